"""Adds adapters to a linear layer's output, for tokens on any mixture of versions.

Two kernels serve all parts of a fused layer at once. The first takes the input down to the rank,
and the second takes that up and adds it, in a gated MLP together with the activation. A tile of
tokens goes through each slot that it has, so tokens need no sorting. Sums have a fixed order, so a
result repeats to the last bit. Where `a` stands below the base's weights, their product can
replace the first.

- `a` is [slots, parts x rank, inputs], and `b` is [slots, outputs, rank].
- `slots` has each token's slot, or -1 for the base model.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl

from rollserve.engine.kernels.overlap import CORES, prefetch, wait_for_inputs

MOST_PARTS = 4
RANK_MULTIPLE = 16
NO_GATE, SILU, GELU = range(3)

_NONE = tl.constexpr(2**20)
_SILU, _GELU = tl.constexpr(SILU), tl.constexpr(GELU)
_MOST_SPLITS = 32
# By the most tokens in a step, from a search on an H100: a tile's tokens, outputs and inputs.
_SHRINKING = {32: (16, 32, 256), 512: (32, 32, 256), 2**31: (64, 64, 128)}
_EXPANDED_AT_ONCE, _FEW_OUTPUTS = 64, 2**19
# With more, few programs start early, and the others would only wait longer for their first load.
_PREFETCHED_TOKENS = 128


def reference(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, slots: torch.Tensor, sizes: list[int]
) -> torch.Tensor:
    """What the adapters add."""
    added = x.new_zeros(len(x), sum(sizes), dtype=torch.float32)
    for slot in range(len(a)):
        pairs = zip(a[slot].float().chunk(len(sizes)), b[slot].float().split(sizes), strict=True)
        own = x[slots == slot].float()
        added[slots == slot] = torch.cat([own @ down.T @ up.T for down, up in pairs], 1)
    return added


def make_tickets(device: torch.device) -> torch.Tensor:
    """A counter for each tile whose sums `shrink` may split, which it leaves at zero. Calls that
    share them must not overlap."""
    return torch.zeros(CORES, dtype=torch.int32, device=device)


def shrink(
    x: torch.Tensor, a: torch.Tensor, slots: torch.Tensor, tickets: torch.Tensor
) -> torch.Tensor:
    (tokens, inputs), columns = x.shape, a.shape[1]
    rows, width, step = next(tile for most, tile in _SHRINKING.items() if tokens <= most)
    width, step = min(width, triton.next_power_of_2(columns)), step * 2 // x.element_size()
    grid = triton.cdiv(columns, width), triton.cdiv(tokens, rows)
    steps = triton.cdiv(inputs, step)
    splits = max(1, min(_MOST_SPLITS, steps // 2, CORES // (grid[0] * grid[1])))
    span = triton.cdiv(steps, splits) * step
    splits = triton.cdiv(inputs, span)
    low = x.new_empty(tokens, columns)
    sums = x.new_empty(splits, tokens, columns, dtype=torch.float32)
    _shrink[(*grid, splits)](
        *(x, a, slots, low, sums, tickets, tokens, x.stride(0), inputs, columns, span),
        *(rows, width, step),
    )
    return low


def expand(
    y: torch.Tensor,
    low: torch.Tensor | None,
    b: torch.Tensor,
    slots: torch.Tensor,
    sizes: list[int],
    gate: int = NO_GATE,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Gives the layer's output, whose parts have these `sizes`.

    Without `low`, `y` goes on with the columns of every slot's A, and may come in splits. With a
    `gate`, SILU or GELU, the output is that function of the first part, times the second. With
    `low` and no gate, it is written over `y`.
    """
    y, (_, outputs, rank) = y.view(-1, *y.shape[-2:]), b.shape
    splits, tokens, _ = y.shape
    if low is None:  # Where it starts, and its strides by token and by slot.
        shrunk = y[0, 0, outputs:], y.stride(1), len(sizes) * rank
    else:
        shrunk = low, low.stride(0), 0
    sizes = sizes[:1] if gate else sizes
    output = b.new_empty(tokens, sum(sizes)) if gate or low is None else y[0]
    rows, width = 16 if tokens <= 32 or tokens * outputs <= _FEW_OUTPUTS else 64, _EXPANDED_AT_ONCE
    ends = [*accumulate(sizes), *[outputs] * MOST_PARTS][:MOST_PARTS]
    _expand[(sum(triton.cdiv(size, width) for size in sizes), triton.cdiv(tokens, rows))](
        (y, y.stride(0), y.stride(1), bias),
        shrunk,
        *(b, slots, output, output.stride(0), tokens, *ends, splits),
        *(rank, rows, width, gate, tokens <= _PREFETCHED_TOKENS),
        launch_pdl=True,
    )
    return output


@triton.jit
def _rows(slots, tokens, ROWS: tl.constexpr):
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    own = tl.load(slots + rows, rows < tokens, -1)
    return rows.to(tl.int64)[:, None], (rows < tokens)[:, None], own


@triton.jit
def _next_slot(own, after):
    return tl.min(tl.where(own > after, own, _NONE))


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x,
    a,
    slots,
    low,
    sums,
    tickets,
    tokens,
    x_stride,
    inputs,
    columns,
    span,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
):
    rows, present, own = _rows(slots, tokens, ROWS)
    outs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    split, total = tl.program_id(2), tl.zeros((ROWS, WIDTH), tl.float32)
    slot = _next_slot(own, -1)
    while slot < _NONE:
        matrix = a + (slot.to(tl.int64) * columns + outs) * inputs
        for at in range(split * span, tl.minimum(split * span + span, inputs), STEP):
            ins = at + tl.arange(0, STEP)
            wanted = (own == slot)[:, None] & (ins < inputs)[None, :]
            given = tl.load(x + rows * x_stride + ins[None, :], wanted, 0)
            weights = tl.load(matrix + ins[:, None], (ins < inputs)[:, None] & (outs < columns), 0)
            total = tl.dot(given, weights, total, "ieee")
        slot = _next_slot(own, slot)
    places, inside = rows * columns + outs, present & (outs < columns)
    if tl.num_programs(2) == 1:
        tl.store(low + places, total, inside)
    else:
        # The last of a tile's programs to get here adds up what all of them have found.
        tl.store(sums + split * tokens * columns + places, total, inside)
        tl.debug_barrier()
        ticket = tickets + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(ticket, 1, sem="acq_rel") == tl.num_programs(2) - 1:
            total = tl.zeros((ROWS, WIDTH), tl.float32)
            for first in range(0, tl.num_programs(2), 4):
                for each in tl.static_range(4):
                    found = sums + (first + each) * tokens * columns + places
                    exists = inside & (first + each < tl.num_programs(2))
                    total += tl.load(found, exists, 0, cache_modifier=".cg")
            tl.store(low + places, total, inside)
            tl.store(ticket, 0)


@triton.jit
def _summed(places, wanted, stride, SPLITS: tl.constexpr):
    total = tl.load(places, wanted, 0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(places + split * stride, wanted, 0)
    return total


@triton.jit
def _add(totals, low, b, slot, own, SPLITS: tl.constexpr, RANK: tl.constexpr, GATE: tl.constexpr):
    """For the rows of one slot. With a gate, the second of the `totals` is the second part's."""
    first, second = totals
    rows, split_stride = low[0] + slot * low[1], low[2]
    outs, inside, slot_stride, part_stride = b
    step: tl.constexpr = min(64, RANK & -RANK)
    wanted, inside = ((own == slot) & (slot >= 0))[:, None], inside & (slot >= 0)
    for at in tl.static_range(0, RANK, step):
        ranks = at + tl.arange(0, step)
        places = outs + slot.to(tl.int64) * slot_stride + ranks[:, None]
        given = _summed(rows + ranks[None, :], wanted, split_stride, SPLITS)
        weights = tl.load(places, inside, 0)
        if GATE:
            more = _summed(rows + RANK + ranks[None, :], wanted, split_stride, SPLITS)
            more_weights = tl.load(places + part_stride, inside, 0)
            second = tl.dot(more.to(weights.dtype), more_weights, second, "ieee")
        first = tl.dot(given.to(weights.dtype), weights, first, "ieee")
    return first, second


@triton.jit
def _next_part(tile, part, start, end, next_end, WIDTH: tl.constexpr):
    tiles = tl.cdiv(end - start, WIDTH)
    past = tile >= tiles
    tile, part = tl.where(past, tile - tiles, tile), part + past.to(tl.int32)
    return tile, part, tl.where(past, end, start), tl.where(past, next_end, end)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    base,
    shrunk,
    b,
    slots,
    output,
    output_stride,
    tokens,
    first_end,
    second_end,
    third_end,
    outputs,
    SPLITS: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    rows, present, own = _rows(slots, tokens, ROWS)
    # Each part has whole tiles, so this walks past the parts before this tile's own.
    zero = tl.zeros((), tl.int32)
    tile, part, start, end = tl.program_id(0), zero, zero, zero + first_end
    tile, part, start, end = _next_part(tile, part, start, end, second_end, WIDTH)
    tile, part, start, end = _next_part(tile, part, start, end, third_end, WIDTH)
    tile, part, start, end = _next_part(tile, part, start, end, outputs, WIDTH)
    outs = start + tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside, slot = outs < end, tl.load(slots + tl.program_id(1) * ROWS)
    if PREFETCH:
        ahead = b + (tl.maximum(slot, 0).to(tl.int64) * outputs + tl.minimum(outs, end - 1)) * RANK
        prefetch(ahead)
        if GATE:
            prefetch(ahead + end * RANK)
    wait_for_inputs()

    y, split_stride, row_stride, bias = base
    y, stored = y + rows * row_stride + outs, present & inside
    first = _summed(y, stored, split_stride, SPLITS)
    second = _summed(y + end, stored, split_stride, SPLITS) if GATE else first
    low = shrunk[0] + rows * shrunk[1] + part * RANK, shrunk[2], split_stride
    matrix = b + outs * RANK, inside, outputs * RANK, end * RANK
    # Most tiles have one slot. Outside the loop, its loads go out together with the others.
    first, second = _add((first, second), low, matrix, slot, own, SPLITS, RANK, GATE)
    own = tl.where(own == slot, -1, own)
    slot = _next_slot(own, -1)
    while slot < _NONE:
        first, second = _add((first, second), low, matrix, slot, own, SPLITS, RANK, GATE)
        slot = _next_slot(own, slot)
    if bias is not None:
        first += tl.load(bias + outs, inside, 0)
        second += tl.load(bias + end + outs, inside & (GATE > 0), 0)
    if GATE == _SILU:
        first *= tl.sigmoid(first) * second
    if GATE == _GELU:  # Its approximation with tanh, written with a sigmoid.
        first *= tl.sigmoid(1.5957691216 * first * (1 + 0.044715 * first * first)) * second
    tl.store(output + rows * output_stride + outs, first, stored)
