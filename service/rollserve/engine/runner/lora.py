"""vLLM's linear LoRA layers with our kernels. vLLM still shards adapters and fills the slots."""

from functools import cache
from typing import Any

import torch
from vllm.lora import layers
from vllm.model_executor.layers import activation, linear
from vllm.model_executor.models.gemma3 import Gemma3MLP
from vllm.model_executor.models.gemma4 import Gemma4MLP
from vllm.model_executor.models.llama import LlamaMLP
from vllm.model_executor.models.qwen2 import Qwen2MLP
from vllm.model_executor.models.qwen2_moe import Qwen2MoeMLP
from vllm.utils.torch_utils import direct_register_custom_op

from rollserve.engine.kernels import lora
from rollserve.engine.runner.tools import OPERATORS

# A subclass of these may compute something else.
_PLAIN_LAYERS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.ReplicatedLinear,
    linear.RowParallelLinear,
)
# These give `gate_up_proj`'s output to `act_fn` and to nothing else.
_GATED_FORWARDS = [each.forward for each in (Gemma3MLP, Gemma4MLP, LlamaMLP, Qwen2MLP, Qwen2MoeMLP)]
# With more tokens, the base product leaves none of the GPU free.
_BESIDE_TOKENS = 512

Step = list[torch.Tensor]
"""Each token's slot, the layer's tickets, and whether any token has an adapter."""


@cache
def _side_stream() -> Any:
    return torch.cuda.Stream(priority=-1)


def _shrink(x: torch.Tensor, a: torch.Tensor, step: Step) -> torch.Tensor:
    slots, tickets, active = step
    return lora.shrink(x, a, slots, tickets) if active.item() else _shrunk_like(x, a)


def _shrink_beside(
    x: torch.Tensor, a: torch.Tensor, step: Step, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also gives the base product. Inductor knows nothing of streams, and reuses the memory of an
    operator's inputs as it returns, so both must end in this one."""
    # Outside a CUDA graph, changing streams would cost the host more than it saves.
    if not (
        step[2].item() and len(x) <= _BESIDE_TOKENS and torch.cuda.is_current_stream_capturing()
    ):
        return _shrink(x, a, step), torch.nn.functional.linear(x, weight, bias)
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        low = _shrink(x, a, step)
    y = torch.nn.functional.linear(x, weight, bias)
    main.wait_stream(side)
    return low, y


def _add(low: torch.Tensor, y: torch.Tensor, b: torch.Tensor, step: Step, sizes: list[int]) -> None:
    if step[2].item():
        lora.expand(y, low, b, step[0], sizes)


def _add_gated(
    low: torch.Tensor, y: torch.Tensor, b: torch.Tensor, step: Step, gelu: bool
) -> torch.Tensor:
    return lora.expand_gated(y, low, b, step[0], gelu)


def _shrunk_like(x: torch.Tensor, a: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], a.shape[1])


def _both_like(x: torch.Tensor, a: torch.Tensor, _: Step, weight: torch.Tensor, __: Any) -> Any:
    return _shrunk_like(x, a), x.new_empty(x.shape[0], weight.shape[0])


def _gated_like(low: torch.Tensor, y: torch.Tensor, *_: Any) -> torch.Tensor:
    return y.new_empty(y.shape[0], y.shape[1] // 2)


direct_register_custom_op("shrink_lora", _shrink, [], _shrunk_like, OPERATORS)
direct_register_custom_op("shrink_lora_beside", _shrink_beside, [], _both_like, OPERATORS)
direct_register_custom_op("add_lora", _add, ["y"], lambda *_: None, OPERATORS)
direct_register_custom_op("add_lora_gated", _add_gated, [], _gated_like, OPERATORS)


class _WithKernels:
    base_layer: Any

    def __init__(self, stock: Any, step: Step) -> None:
        """Takes the place of one of vLLM's layers, whose parts become views of one A and one B."""
        super().__init__(stock.base_layer)  # type: ignore[call-arg]
        slots, _, rank, inputs = (like := stock.lora_a_stacked[0]).shape
        padded, sizes = rank + -rank % lora.RANK_MULTIPLE, list(stock.output_slices)
        self.lora_config, self.output_slices = stock.lora_config, stock.output_slices
        self.step, self.gated, self.gelu = step, False, False
        self.all_a = like.new_zeros(slots, len(sizes) * padded, inputs)
        self.all_b = like.new_zeros(slots, sum(sizes), padded)
        self.lora_a_stacked = self.all_a[:, None].split(padded, 2)
        self.lora_b_stacked = self.all_b[:, None].split(sizes, 2)
        stock.lora_a_stacked = stock.lora_b_stacked = ()  # Their memory is needed for the next.

    def apply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        flat, base, ops = (
            x.reshape(-1, x.shape[-1]).contiguous(),
            self.base_layer,
            torch.ops.rollserve,
        )
        if x.is_cuda and type(base.quant_method) is linear.UnquantizedLinearMethod:
            low, y = ops.shrink_lora_beside(flat, self.all_a, self.step, base.weight, bias)
        else:
            low = ops.shrink_lora(flat, self.all_a, self.step)
            y = base.quant_method.apply(base, flat, bias)
        if self.gated:
            y = ops.add_lora_gated(low, y, self.all_b, self.step, self.gelu)
        else:
            ops.add_lora(low, y, self.all_b, self.step, list(self.output_slices))
        return y.view(*x.shape[:-1], -1)


class Column(_WithKernels, layers.ColumnParallelLinearWithLoRA): ...


class MergedColumn(_WithKernels, layers.MergedColumnParallelLinearWithLoRA): ...


class QKV(_WithKernels, layers.QKVParallelLinearWithLoRA): ...


class MergedQKV(_WithKernels, layers.MergedQKVParallelLinearWithLoRA): ...


class Replicated(_WithKernels, layers.ReplicatedLinearWithLoRA): ...


class Row(_WithKernels, layers.RowParallelLinearWithLoRA): ...


_BY_STOCK_CLASS = {kind.__bases__[1]: kind for kind in _WithKernels.__subclasses__()}


def with_kernels(stock: Any, slots: torch.Tensor, active: torch.Tensor) -> Any:
    """Our layer in place of this one of vLLM's, or None if the kernels do not cover it."""
    kind = _BY_STOCK_CLASS.get(type(stock))
    if kind and type(stock.base_layer) in _PLAIN_LAYERS and stock.n_slices <= lora.MOST_PARTS:
        return kind(stock, [slots, lora.make_tickets(slots.device), active])
    return None


def fuse_activations(model: Any) -> None:
    for module in model.modules():
        if type(module).forward in _GATED_FORWARDS and type(module.gate_up_proj) is MergedColumn:
            gelu = getattr(module.act_fn, "approximate", None) == "tanh"
            if gelu or type(module.act_fn) is activation.SiluAndMul:
                module.gate_up_proj.gated, module.gate_up_proj.gelu = True, gelu
                module.act_fn = torch.nn.Identity()


def compile_kernels(ours: list[Any], most_tokens: int) -> None:
    """vLLM's warm-up has no large step with an adapter, so a batch would have to compile that."""
    for layer in {each.all_a.shape: each for each in ours if each.all_a.is_cuda}.values():
        x = layer.all_a.new_zeros(most_tokens, layer.all_a.shape[2])
        lora.shrink(x, layer.all_a, *layer.step[:2])
