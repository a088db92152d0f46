"""A linear layer's product for a few tokens, together with its adapters' way down to the rank.

Such a product is bound by reading the weights. Where they have too few rows to keep every core
busy, the sum over the inputs is split, and `lora.expand` adds the splits up.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rollserve.engine.kernels.overlap import wait_for_inputs

_CORES, _SHARED_BYTES = 132, 220 * 1024
# From a search on an H200, over the layers of models from 1.5B to 70B. By the programs that a core
# must take, from one up: a tile's outputs and inputs.
_TILES = (64, 128), (64, 128), (64, 64), (128, 64)
_MOST_SPLITS, _SHORTEST_SPLIT, _MOST_STAGES = 4, 1024, 6


def covers(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """With more tokens cuBLAS is faster, since its programs share their reads of `x`."""
    most_tokens = 128 if len(weight) <= _CORES * _TILES[0][0] else 64
    aligned = not (x.shape[1] % 8 or x.data_ptr() % 16 or weight.data_ptr() % 16)
    return len(x) <= most_tokens and x.element_size() == 2 and aligned and weight.is_contiguous()


def multiply(
    x: torch.Tensor, weight: torch.Tensor, a: torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The base's output, and what `lora.shrink` gives, each as [splits, tokens, columns]."""
    (tokens, inputs), outputs, columns = x.shape, len(weight), a.shape[1]
    rows, every_a = max(16, triton.next_power_of_2(tokens)), a.flatten(0, 1)
    narrow_tiles = triton.cdiv(outputs + columns, _TILES[0][0])
    width, step = _TILES[min(narrow_tiles // _CORES, len(_TILES) - 1)]
    splits = max(1, min(_MOST_SPLITS, _CORES // narrow_tiles, inputs // _SHORTEST_SPLIT))
    span = triton.cdiv(inputs, splits * step) * step
    at_once = triton.cdiv(outputs + columns, width * _CORES)
    stages = _SHARED_BYTES // at_once // ((width + rows) * step * x.element_size())
    kind = x.dtype if splits == 1 else torch.float32
    y, low = (x.new_empty(splits, tokens, size, dtype=kind) for size in (outputs, columns))
    _multiply[(splits, triton.cdiv(outputs, width) + triton.cdiv(len(every_a), width))](
        TensorDescriptor(x, x.shape, [inputs, 1], [rows, step]),
        *(TensorDescriptor.from_tensor(each, [width, step]) for each in (weight, every_a)),
        *(slots, y, low, tokens, inputs, outputs, columns, span, rows, width, step),
        num_stages=max(3, min(stages, _MOST_STAGES)),
        launch_pdl=True,
    )
    return y, low


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x,
    weight,
    every_a,
    slots,
    y,
    low,
    tokens,
    inputs,
    outputs,
    columns,
    span,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    wait_for_inputs()
    split, rows = tl.program_id(0), tl.arange(0, ROWS)[None, :]
    start, end = split * span, tl.minimum(split * span + span, inputs)
    first, outs = tl.program_id(1) * WIDTH, tl.arange(0, WIDTH)[:, None]
    if first < outputs:
        total = _product(weight, first, x, start, end, ROWS, WIDTH, STEP)
        places = y + (split * tokens + rows) * outputs + first + outs
        tl.store(places, total, (first + outs < outputs) & (rows < tokens))
    else:
        # These tiles run over all slots' A, and each token keeps the columns of its own.
        first -= tl.cdiv(outputs, WIDTH) * WIDTH
        own = tl.load(slots + rows, rows < tokens, -1) * columns - first
        if tl.max(((own > -columns) & (own < WIDTH)).to(tl.int32)):
            total = _product(every_a, first, x, start, end, ROWS, WIDTH, STEP)
            places = low + (split * tokens + rows) * columns + outs - own
            tl.store(places, total, (outs >= own) & (outs < own + columns))


@triton.jit
def _product(
    matrix, first, x, start, end, ROWS: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr
):
    """Transposed, since a Hopper's fastest products need 64 rows on their left side."""
    total = tl.zeros((WIDTH, ROWS), tl.float32)
    for at in range(start, end, STEP):
        total = tl.dot(matrix.load([first, at]), x.load([0, at]).T, total)
    return total
