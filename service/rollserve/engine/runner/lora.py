"""vLLM's linear LoRA layers with our kernels. vLLM still shards adapters and fills the slots."""

from typing import Any

import torch
from torch import Tensor
from vllm.lora import layers
from vllm.model_executor.layers import activation, linear
from vllm.model_executor.models.gemma3 import Gemma3MLP
from vllm.model_executor.models.gemma4 import Gemma4MLP
from vllm.model_executor.models.llama import LlamaMLP
from vllm.model_executor.models.qwen2 import Qwen2MLP
from vllm.model_executor.models.qwen2_moe import Qwen2MoeMLP
from vllm.model_executor.offloader import NoopOffloader, get_offloader
from vllm.utils.torch_utils import direct_register_custom_op

from rollserve.engine.kernels import few_tokens, lora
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
# Up to this many tokens times rows of all slots' A, a wider product costs less than `shrink`.
_JOINED_WORK = 2**18

Operands = list[Tensor]
"""A layer's A and B, the tokens' slots, its tickets, and whether any token has an adapter."""


def _linear(
    x: Tensor, joined: Tensor, bias: Tensor | None, operands: Operands, sizes: list[int], gate: int
) -> Tensor:
    """A whole layer that is not quantized. `joined` is the base's weights, and below them A."""
    a, b, slots, _, active = operands
    outputs = sum(sizes)
    if active.item() and few_tokens.covers(x, outputs):
        y = few_tokens.multiply(x, joined, outputs, a.shape[1], slots)
    elif active.item() and len(x) * (len(joined) - outputs) <= _JOINED_WORK:
        y = x @ joined.T
    else:
        y = torch.nn.functional.linear(x, joined[:outputs], bias)
        return _adapted(x, y, operands, sizes, gate)
    return lora.expand(y, None, b, slots, sizes, gate, bias)


def _adapted(x: Tensor, y: Tensor, operands: Operands, sizes: list[int], gate: int) -> Tensor:
    """Without a gate, this is `y` itself."""
    a, b, slots, tickets, active = operands
    if not (gate or active.item()):
        return y
    low = lora.shrink(x, a, slots, tickets) if active.item() else x.new_empty(len(x), a.shape[1])
    return lora.expand(y, low, b, slots, sizes, gate)


def _add(x: Tensor, y: Tensor, operands: Operands, sizes: list[int]) -> None:
    _adapted(x, y, operands, sizes, lora.NO_GATE)


def _output_like(x: Tensor, *rest: Any) -> Tensor:
    *_, sizes, gate = rest
    return x.new_empty(x.shape[0], sizes[0] if gate else sum(sizes))


direct_register_custom_op("linear_with_lora", _linear, [], _output_like, OPERATORS)
direct_register_custom_op("add_lora_gated", _adapted, [], _output_like, OPERATORS)
direct_register_custom_op("add_lora", _add, ["y"], lambda *_: None, OPERATORS)


def _may_move_weights(base: Any) -> bool:
    """Not if they are quantized, or are kept on the host."""
    is_plain = type(base.quant_method) is linear.UnquantizedLinearMethod
    is_matrix = is_plain and base.weight.ndim == 2  # A convolution may pose as a linear layer.
    return is_matrix and base.weight.is_cuda and type(get_offloader()) is NoopOffloader


class _WithKernels:
    base_layer: Any

    def __init__(self, stock: Any, token_slots: Tensor, active: Tensor) -> None:
        """Takes the place of one of vLLM's layers, whose parts become views of one A and one B."""
        super().__init__(stock.base_layer)  # type: ignore[call-arg]
        slots, _, rank, inputs = (like := stock.lora_a_stacked[0]).shape
        padded, sizes = rank + -rank % lora.RANK_MULTIPLE, list(stock.output_slices)
        self.lora_config, self.output_slices = stock.lora_config, stock.output_slices
        every_a, self.joined = like.new_zeros(slots * len(sizes) * padded, inputs), None
        if _may_move_weights(self.base_layer):
            self.joined = torch.cat([(weight := self.base_layer.weight).data, every_a])
            weight.data, every_a = self.joined.split([len(weight), len(every_a)])
        self.all_a = every_a.view(slots, -1, inputs)
        self.all_b = like.new_zeros(slots, sum(sizes), padded)
        self.lora_a_stacked = self.all_a[:, None].split(padded, 2)
        self.lora_b_stacked = self.all_b[:, None].split(sizes, 2)
        tickets, self.gate = lora.make_tickets(like.device), lora.NO_GATE
        self.operands = [self.all_a, self.all_b, token_slots, tickets, active]
        stock.lora_a_stacked = stock.lora_b_stacked = ()  # Their memory is needed for the next.

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        flat, base = x.reshape(-1, x.shape[-1]).contiguous(), self.base_layer
        ops, own = torch.ops.rollserve, (self.operands, list(self.output_slices))
        if self.joined is not None:
            y = ops.linear_with_lora(flat, self.joined, bias, *own, self.gate)
        elif self.gate:
            y = ops.add_lora_gated(flat, base.quant_method.apply(base, flat, bias), *own, self.gate)
        else:
            ops.add_lora(flat, y := base.quant_method.apply(base, flat, bias), *own)
        return y.view(*x.shape[:-1], -1)


class Column(_WithKernels, layers.ColumnParallelLinearWithLoRA): ...


class MergedColumn(_WithKernels, layers.MergedColumnParallelLinearWithLoRA): ...


class QKV(_WithKernels, layers.QKVParallelLinearWithLoRA): ...


class MergedQKV(_WithKernels, layers.MergedQKVParallelLinearWithLoRA): ...


class Replicated(_WithKernels, layers.ReplicatedLinearWithLoRA): ...


class Row(_WithKernels, layers.RowParallelLinearWithLoRA): ...


_BY_STOCK_CLASS = {kind.__bases__[1]: kind for kind in _WithKernels.__subclasses__()}


def with_kernels(stock: Any, slots: Tensor, active: Tensor) -> Any:
    """Our layer in place of this one of vLLM's, or None if the kernels do not cover it."""
    kind = _BY_STOCK_CLASS.get(type(stock))
    if kind and type(stock.base_layer) in _PLAIN_LAYERS and stock.n_slices <= lora.MOST_PARTS:
        return kind(stock, slots, active)
    return None


def fuse_activations(model: Any) -> None:
    for module in model.modules():
        if type(module).forward in _GATED_FORWARDS and type(module.gate_up_proj) is MergedColumn:
            gelu = getattr(module.act_fn, "approximate", None) == "tanh"
            if gelu or type(module.act_fn) is activation.SiluAndMul:
                module.gate_up_proj.gate = lora.GELU if gelu else lora.SILU
                module.act_fn = torch.nn.Identity()


def compile_kernels(ours: list[Any], most_tokens: int) -> None:
    """vLLM's warm-up has no large step with an adapter, so a batch would have to compile that."""
    for layer in {each.all_a.shape: each for each in ours if each.all_a.is_cuda}.values():
        a, _, slots, tickets, _ = layer.operands
        lora.shrink(a.new_zeros(most_tokens, a.shape[2]), a, slots, tickets)
