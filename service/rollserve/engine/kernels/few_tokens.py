"""A linear layer's product for a few tokens, together with its adapters' way down to the rank.

Such a product is bound by reading the weights. Where they have too few rows to keep every core
busy, the sum over the inputs is split, and `lora.expand` adds the splits up.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rollserve.engine.kernels.overlap import CORES, wait_for_inputs

_SHARED_BYTES = 220 * 1024
# From a search on an H200, over the layers of models from 1.5B to 70B. By the programs that a core
# must take, from one up: a tile's outputs and inputs.
_TILES = (64, 128), (64, 128), (64, 64), (128, 64)
_MOST_SPLITS, _SHORTEST_SPLIT, _MOST_STAGES = 4, 1024, 6


def covers(x: torch.Tensor, outputs: int) -> bool:
    """With more tokens cuBLAS is faster, since its programs share their reads of `x`."""
    most_tokens = 128 if outputs <= CORES * _TILES[0][0] else 64
    aligned = not (x.shape[1] % 8 or x.data_ptr() % 16)
    return len(x) <= most_tokens and x.element_size() == 2 and aligned


def multiply(
    x: torch.Tensor, joined: torch.Tensor, outputs: int, columns: int, slots: torch.Tensor
) -> torch.Tensor:
    """`joined` has the base's `outputs` rows, and then `columns` rows for each slot. The result is
    [splits, tokens, its rows], and is left undefined for the slots that no token has."""
    (tokens, inputs), rows = x.shape, max(16, triton.next_power_of_2(len(x)))
    narrow_tiles = triton.cdiv(outputs + columns, _TILES[0][0])
    width, step = _TILES[min(narrow_tiles // CORES, len(_TILES) - 1)]
    splits = max(1, min(_MOST_SPLITS, CORES // narrow_tiles, inputs // _SHORTEST_SPLIT))
    span = triton.cdiv(inputs, splits * step) * step
    at_once = triton.cdiv(outputs + columns, width * CORES)
    stages = _SHARED_BYTES // at_once // ((width + rows) * step * x.element_size())
    y = x.new_empty(splits, tokens, len(joined), dtype=x.dtype if splits == 1 else torch.float32)
    _multiply[(splits, triton.cdiv(len(joined), width))](
        TensorDescriptor(x, x.shape, [inputs, 1], [rows, step]),
        TensorDescriptor.from_tensor(joined, [width, step]),
        *(slots, y, tokens, inputs, outputs, columns, len(joined), span, rows, width, step),
        num_stages=max(3, min(stages, _MOST_STAGES)),
        launch_pdl=True,
    )
    return y


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x,
    joined,
    slots,
    y,
    tokens,
    inputs,
    outputs,
    columns,
    every,
    span,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    wait_for_inputs()
    split, rows = tl.program_id(0), tl.arange(0, ROWS)[None, :]
    first, wanted = tl.program_id(1) * WIDTH, 1
    if first >= outputs:
        own = outputs + tl.load(slots + rows, rows < tokens, -1) * columns - first
        wanted = tl.max(((own > -columns) & (own < WIDTH)).to(tl.int32))
    if wanted:
        # Transposed, since a Hopper's fastest products need 64 rows on their left side.
        total = tl.zeros((WIDTH, ROWS), tl.float32)
        for at in range(split * span, tl.minimum(split * span + span, inputs), STEP):
            total = tl.dot(joined.load([first, at]), x.load([0, at]).T, total)
        outs = first + tl.arange(0, WIDTH)[:, None]
        places = y + (split * tokens + rows) * every + outs
        tl.store(places, total, (outs < every) & (rows < tokens))
