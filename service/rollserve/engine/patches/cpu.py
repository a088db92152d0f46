"""What vLLM gets wrong on a CPU."""

from typing import Any

from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe import layer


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
