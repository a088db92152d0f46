"""What vLLM gets wrong on a CPU."""

from typing import Any

from torch import arange
from torch.nn.functional import scaled_dot_product_attention
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe import layer
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.v1.attention.backends import cpu_attn


def leave_base_rows_alone() -> None:
    """The base model's rows have the slot -1, which the CPU's kernels take for the last slot."""
    shrink = PunicaWrapperCPU._apply_shrink

    def shrink_adapted_rows(self: Any, low: Any, *rest: Any) -> None:
        shrink(self, low, *rest)
        if not self.no_lora:
            low[self.token_lora_indices < 0] = 0

    PunicaWrapperCPU._apply_shrink = shrink_adapted_rows


def leave_experts_to_cpu() -> None:
    """With any LoRA, vLLM takes the GPU's kernel for experts, though they have no adapter."""
    config = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **given: config(**given | {"is_lora_enabled": False})


def place_patches_without_triton() -> None:
    """Qwen's tower finds its patches' positions in Triton, whose interpreter has no bfloat16."""
    from vllm.model_executor.models import qwen3_vl

    qwen3_vl.HAS_TRITON = False


def repack_experts() -> None:
    """vLLM packs experts for the CPU's kernel only at the first load, and not at a reload."""
    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def set_up_anew(self: Any, **given: Any) -> None:
        self.moe_kernel = None
        set_up(self, **given)

    UnquantizedFusedMoEMethod._setup_kernel = set_up_anew


def see_whole_images() -> None:
    """In Gemma, an image's tokens all see each other, but the CPU's attention is always causal.

    The engine gives a CPU such a prompt in one piece.
    """
    builder, impl = cpu_attn.CPUAttentionMetadataBuilder, cpu_attn.CPUAttentionBackendImpl
    build, forward = builder.build, impl.forward

    def with_images(self: Any, prefix: int, common: Any, **rest: Any) -> Any:
        built, starts = build(self, prefix, common, **rest), common.query_start_loc.tolist()
        built.images = [
            (starts[row], first, last + 1)
            for row, own in (common.mm_req_doc_ranges or {}).items()
            for first, last in own
            if starts[row + 1] - starts[row] == common.seq_lens[row]
        ]
        return built

    def attend(self: Any, layer: Any, *given: Any, **rest: Any) -> Any:
        output, window = forward(self, layer, *given, **rest), self.sliding_window
        for start, first, end in getattr(given[4], "images", ()):
            places = arange(end)
            seen = (places >= first) | (places[first:, None] - places < window) | (window < 0)
            query, key, value = (each[start:][:end].transpose(0, 1) for each in given[:3])
            output[start + first : start + end] = scaled_dot_product_attention(
                query[:, first:], key, value, seen, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output

    builder.build, impl.forward = with_images, attend
