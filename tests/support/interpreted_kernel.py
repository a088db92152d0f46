"""Holds a graph with `ExpandByLayer` against vLLM's kernel, both in Triton's interpreter."""

from unittest import mock

import torch
import triton
from functorch.compile import aot_function

# Without a GPU, vLLM puts stand-ins there.
with mock.patch.multiple("vllm.triton_utils", triton=triton, tl=triton.language):
    from vllm.lora.ops import triton_ops
    from vllm.lora.ops.triton_ops import lora_expand_op

    from rollserve.engine.kernels import lora_expand

SIZES, OFFSET, RANK = [96, 40, 24], 8, 8
# vLLM knows a matrix by its address, so none may be freed.
kept = []


def with_the_pass(module, _):
    lora_expand.ExpandByLayer()(module.graph)
    module.recompile()
    return module


def check(tokens, offset, launches):
    slots = triton_ops.LoRAKernelMeta.make(2, tokens, "cpu")
    slots.prepare_tensors(torch.arange(tokens, dtype=torch.int32) % 3 - 1)  # -1 is the base model.
    matrices = [torch.randn(2, 1, size, RANK).half() for size in SIZES]
    kept.append(matrices)
    start = torch.randn(tokens, offset + sum(SIZES)).half()
    given = torch.randn(len(SIZES), tokens, RANK), matrices, start, *slots.meta_args(tokens, False)

    def layer(inputs, matrices, start, *routing):
        output = start.clone()
        triton_ops.lora_expand(inputs, matrices, output, *routing, offset, True)
        return output

    wanted = layer(*given)
    assert not torch.equal(wanted, start)
    tiles = lora_expand_op.get_lora_op_configs
    with mock.patch.object(lora_expand_op, "get_lora_op_configs", wraps=tiles) as launch:
        assert torch.equal(aot_function(layer, with_the_pass)(*given), wanted)
    assert launch.call_count == launches


if __name__ == "__main__":
    torch.manual_seed(0)
    lora_expand._FEWEST_OUTPUTS = 10 * sum(SIZES)
    check(tokens=9, offset=0, launches=1)
    check(tokens=20, offset=0, launches=len(SIZES))
    check(tokens=20, offset=OFFSET, launches=len(SIZES))
