"""Recurrent layers: Qwen3.5's with our kernels, and fewer copies of any hybrid's state."""

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.utils import torch_utils
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend

from rollserve.engine.kernels import delta_rule
from rollserve.engine.runner.tools import OPERATORS


def register(config: Any) -> None:
    """Before the model is built. Our kernels keep more in a page than vLLM's, so all or none do."""
    text = config.model_config.hf_text_config
    if not (
        text.model_type in ("qwen3_5_text", "qwen3_5_moe_text")
        and text.linear_key_head_dim == text.linear_value_head_dim == 128
        and (text.linear_conv_kernel_dim, text.hidden_act) == (delta_rule.TAPS, "silu")
        and config.cache_config.mamba_ssm_cache_dtype == "float32"
        and not config.kv_transfer_config
    ):
        return
    shapes = mamba_utils.MambaStateShapeCalculator
    stock = shapes.gated_delta_net_state_shape

    def with_log(*args: Any, **kwargs: Any) -> Any:
        recent, (heads, values, keys) = stock(*args, **kwargs)
        return recent, (heads, values + delta_rule.EXTRA_ROWS, keys)

    shapes.gated_delta_net_state_shape = with_log
    PluggableLayer.register_oot(DeltaNet, QwenGatedDeltaNetAttention.__name__)


class DeltaNet(QwenGatedDeltaNetAttention):
    """Its operator is not one at which vLLM cuts the CUDA graph of a step with a prefill."""

    def get_attn_backend(self) -> type:
        return _Backend

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        mixed, _ = self.in_proj_qkvz(hidden_states)
        gates, _ = self.in_proj_ba(hidden_states)
        z = mixed[:, self.conv_dim // self.tp_size :].unflatten(1, (-1, self.head_v_dim))
        output = mixed.new_zeros(z.shape)
        name = torch_utils._encode_layer_name(self.prefix)
        torch.ops.rollserve.delta_rule(mixed, gates, output, name)
        return self._output_projection(output, z)


def _attend(
    mixed: torch.Tensor, gates: torch.Tensor, output: torch.Tensor, name: torch_utils.LayerNameType
) -> None:
    context = get_forward_context()
    layer = context.no_compile_layers[torch_utils._resolve_layer_name(name)]
    if rows := (context.attn_metadata or {}).get(layer.prefix):  # vLLM's first run has no cache.
        recent, states = layer.kv_cache
        cache = recent.mT if mamba_utils.is_conv_state_dim_first() else recent, states
        weights = delta_rule.Weights(layer.conv1d.weight, layer.A_log, layer.dt_bias)
        x, (b, a) = mixed[:, : layer.conv_dim // layer.tp_size], layer.split_ba(gates)
        delta_rule.attend(x, b, a, weights, cache, rows, output)


torch_utils.direct_register_custom_op("delta_rule", _attend, ["output"], lambda *_: None, OPERATORS)


class _Builder(AttentionMetadataBuilder):
    """The kernels read vLLM's own input buffers, which stay where they are."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> delta_rule.Rows:
        step, block = common_attn_metadata, self.kv_cache_spec.block_size
        return delta_rule.Rows(
            step.query_start_loc, step.seq_lens, step.block_table_tensor, block, only_decodes=False
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> delta_rule.Rows:
        """vLLM calls this only for the graph of a whole decode step."""
        return self.build(0, common_attn_metadata)._replace(only_decodes=True)


class _Backend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _Builder


def skip_idle_copies(model_state: Any, block: int) -> None:
    """vLLM launches thousands of programs at each step to copy state between blocks. Without a
    draft model it moves only when a sample enters another block, and the host knows when that is.
    """

    def move_if_needed(batch: Any, *rest: Any) -> None:
        last = batch.num_computed_tokens_np - 1
        if (last // block != (last + batch.num_scheduled_tokens) // block).any():
            type(model_state).preprocess_state(model_state, batch, *rest)

    model_state.preprocess_state = move_if_needed
    model_state.postprocess_state = lambda *_: None  # It only takes failed drafts back.
