"""Runs vLLM's second LoRA kernel once for each layer of a fused one, where that is faster.

Given several layers, the kernel reads their offsets from memory. Triton then knows nothing of their
alignment, and moves the output two bytes at a time. The results are the same to the last bit.
"""

from typing import Any

import torch
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.lora.ops.triton_ops import lora_expand

# With fewer outputs than this, the extra launches cost more than they save.
_FEWEST_OUTPUTS = 1_500_000

_THEIRS = lora_expand.default


def expand(
    inputs: torch.Tensor, matrices: list[torch.Tensor], output: torch.Tensor, *rest: Any
) -> None:
    if output.numel() < _FEWEST_OUTPUTS:
        _THEIRS(inputs, matrices, output, *rest)
        return
    names = [argument.name for argument in _THEIRS._schema.arguments[3:]]
    # torch leaves out the last arguments where they have their defaults.
    given = dict(zip(names, rest, strict=False))
    offset = given.pop("offset_start", 0)
    for own, matrix in zip(inputs.split(1), matrices, strict=True):
        _THEIRS(own, [matrix], output, **given, offset_start=offset)
        offset += matrix.shape[-2]


_library = torch.library.Library("rollserve", "DEF")
_library.define(str(_THEIRS._schema).removeprefix("vllm::"))
_library.impl("lora_expand", expand, "CompositeExplicitAutograd")


class ExpandByLayer(InductorPass):
    """Puts our operator in the place of vLLM's. A worker gets both when it unpickles this."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            # By now an operator that writes in place is the first argument of a wrapper.
            if node.args and node.args[0] is _THEIRS:
                node.update_arg(0, torch.ops.rollserve.lora_expand.default)
