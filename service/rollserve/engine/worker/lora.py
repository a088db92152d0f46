"""Gives vLLM's linear LoRA layers our kernels. vLLM still shards adapters and fills the slots."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers import linear
from vllm.model_executor.models.llama import LlamaMLP
from vllm.model_executor.models.qwen2 import Qwen2MLP
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.utils import CpuGpuBuffer

from rollserve.engine.kernels import lora
from rollserve.engine.worker.tools import mix_in

# A subclass of these may compute something else.
_PLAIN_LAYERS = (
    linear.ColumnParallelLinear,
    linear.MergedColumnParallelLinear,
    linear.QKVParallelLinear,
    linear.RowParallelLinear,
)
# These give `gate_up_proj`'s output to SiLU and to nothing else.
_GATED_FORWARDS = (LlamaMLP.forward, Qwen2MLP.forward)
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


def _add_gated(low: torch.Tensor, y: torch.Tensor, b: torch.Tensor, step: Step) -> torch.Tensor:
    return lora.expand_gated(y, low, b, step[0])


def _shrunk_like(x: torch.Tensor, a: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], a.shape[1])


def _both_like(x: torch.Tensor, a: torch.Tensor, _: Step, weight: torch.Tensor, __: Any) -> Any:
    return _shrunk_like(x, a), x.new_empty(x.shape[0], weight.shape[0])


def _gated_like(low: torch.Tensor, y: torch.Tensor, *_: Any) -> torch.Tensor:
    return y.new_empty(y.shape[0], y.shape[1] // 2)


_library = torch.library.Library("rollserve", "FRAGMENT")
direct_register_custom_op("shrink_lora", _shrink, [], _shrunk_like, _library)
direct_register_custom_op("shrink_lora_beside", _shrink_beside, [], _both_like, _library)
direct_register_custom_op("add_lora", _add, ["y"], lambda *_: None, _library)
direct_register_custom_op("add_lora_gated", _add_gated, [], _gated_like, _library)


class _Adapted:
    base_layer: Any
    output_slices: tuple[int, ...]
    all_a: torch.Tensor
    all_b: torch.Tensor
    step: Step
    gated: bool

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
            y = ops.add_lora_gated(low, y, self.all_b, self.step)
        else:
            ops.add_lora(low, y, self.all_b, self.step, list(self.output_slices))
        return y.view(*x.shape[:-1], -1)


class Adapters:
    def __init__(self, manager: Any, most_tokens: int, pinned: bool) -> None:
        self._manager = manager
        self._slots = CpuGpuBuffer(
            most_tokens, dtype=torch.int32, device=manager.device, pin_memory=pinned
        )
        # On the host, so that a graph which is captured without adapters has no kernel for them.
        self._active = torch.zeros(1, dtype=torch.bool, device="cpu")
        self.route(())
        layers = {each for each in manager.modules.values() if isinstance(each, BaseLayerWithLoRA)}
        covered = set(filter(_is_covered, layers))
        for layer in covered:
            _adapt(layer, [self._slots.gpu, lora.make_tickets(manager.device), self._active])
        for layer in {each.all_a.shape: each for each in covered if each.all_a.is_cuda}.values():
            # vLLM's own warm-up has no large step with an adapter, so a batch would compile that.
            x = layer.all_a.new_zeros(most_tokens, layer.all_a.shape[2])
            lora.shrink(x, layer.all_a, *layer.step[:2])
        for module in manager.model.modules():
            if type(module).forward in _GATED_FORWARDS and module.gate_up_proj in covered:
                module.gate_up_proj.gated, module.act_fn = True, torch.nn.Identity()
        self.covers_all = covered == layers

    def route(self, adapter_ids: Sequence[int]) -> None:
        """Takes the adapter of each token in the next step. 0 is the base model."""
        ids, slots = np.array(adapter_ids, np.int64), self._slots.np
        slots.fill(-1)
        for adapter_id in np.unique(ids[ids > 0]):
            slots[: len(ids)][ids == adapter_id] = self._manager.lora_index_to_id.index(adapter_id)
        self._active.numpy()[0] = ids.any()
        self._slots.copy_to_gpu()


def _is_covered(layer: Any) -> bool:
    return type(layer.base_layer) in _PLAIN_LAYERS and layer.n_slices <= lora.MOST_PARTS


def _adapt(layer: Any, step: Step) -> None:
    """The parts' matrices become views of one A and one B."""
    slots, _, rank, inputs = (like := layer.lora_a_stacked[0]).shape
    padded, sizes = rank + -rank % lora.RANK_MULTIPLE, list(layer.output_slices)
    mix_in(layer, _Adapted)
    layer.step, layer.gated = step, False
    layer.all_a = like.new_zeros(slots, len(sizes) * padded, inputs)
    layer.all_b = like.new_zeros(slots, sum(sizes), padded)
    layer.lora_a_stacked = layer.all_a[:, None].split(padded, 2)
    layer.lora_b_stacked = layer.all_b[:, None].split(sizes, 2)
