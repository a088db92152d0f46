"""Adds adapters to a linear layer's output, for tokens on any mixture of versions.

Two kernels serve all parts of a fused layer at once. The first takes the input down to the rank,
and the second takes that up and adds it, in a gated MLP together with the activation. A tile of
tokens goes through each slot that it has, so tokens need no sorting. Sums have a fixed order, so a
result repeats to the last bit.

- `a` is [slots, parts x rank, inputs], and `b` is [slots, outputs, rank].
- `slots` has each token's slot, or -1 for the base model.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl

MOST_PARTS = 4
RANK_MULTIPLE = 16

_NONE = tl.constexpr(2**20)
# The most programs among which sums are split, and so the most tiles that have split sums.
_PROGRAMS = 132
_MOST_SPLITS = 32
# By the most tokens in a step, from a search on an H100: a tile's tokens, outputs and inputs.
_SHRINKING = {32: (16, 32, 256), 512: (32, 32, 256), 2**31: (64, 64, 128)}
_EXPANDED_AT_ONCE = 64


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
    """Counters that `shrink` leaves at zero. Calls that share them must not overlap."""
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)


def shrink(
    x: torch.Tensor, a: torch.Tensor, slots: torch.Tensor, tickets: torch.Tensor
) -> torch.Tensor:
    (tokens, inputs), columns = x.shape, a.shape[1]
    rows, width, step = next(tile for most, tile in _SHRINKING.items() if tokens <= most)
    width, step = min(width, triton.next_power_of_2(columns)), step * 2 // x.element_size()
    grid = triton.cdiv(columns, width), triton.cdiv(tokens, rows)
    steps = triton.cdiv(inputs, step)
    splits = max(1, min(_MOST_SPLITS, steps // 2, _PROGRAMS // (grid[0] * grid[1])))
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
    y: torch.Tensor, low: torch.Tensor, b: torch.Tensor, slots: torch.Tensor, sizes: list[int]
) -> None:
    """Adds to `y`, whose parts have these `sizes`."""
    rows, width = _expanded_rows(y), _EXPANDED_AT_ONCE
    ends = [*accumulate(sizes), *[y.shape[1]] * MOST_PARTS][:MOST_PARTS]
    grid = sum(triton.cdiv(size, width) for size in sizes), triton.cdiv(len(y), rows)
    _expand[grid](
        *(y, low, b, slots, len(y), y.stride(0), low.stride(0), *ends),
        *(b.shape[2], _rank_step(b), rows, width),
    )


def expand_gated(
    y: torch.Tensor, low: torch.Tensor, b: torch.Tensor, slots: torch.Tensor, gelu: bool
) -> torch.Tensor:
    """Adds to both halves of `y`, and gives the first one's SiLU or GELU times the second."""
    rows, width = _expanded_rows(y), _EXPANDED_AT_ONCE
    output = y.new_empty(len(y), half := y.shape[1] // 2)
    _expand_gated[(triton.cdiv(half, width), triton.cdiv(len(y), rows))](
        *(y, low, b, slots, output, len(y), y.stride(0), low.stride(0), half),
        *(b.shape[2], _rank_step(b), rows, width, gelu),
    )
    return output


def _expanded_rows(y: torch.Tensor) -> int:
    return 16 if len(y) <= 32 else 32


def _rank_step(b: torch.Tensor) -> int:
    return min(64, b.shape[2] & -b.shape[2])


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
def _add(
    total, low, matrix, slot, own, outs, end, slot_stride, RANK: tl.constexpr, STEP: tl.constexpr
):
    """For the rows of one slot. `low` points at each row's numbers for this part."""
    for at in tl.static_range(0, RANK, STEP):
        ranks = at + tl.arange(0, STEP)
        given = tl.load(low + ranks[None, :], ((own == slot) & (slot >= 0))[:, None], 0)
        places = slot.to(tl.int64) * slot_stride + outs * RANK + ranks[:, None]
        total = tl.dot(
            given, tl.load(matrix + places, (outs < end) & (slot >= 0), 0), total, "ieee"
        )
    return total


@triton.jit
def _next_part(tile, part, start, end, next_end, WIDTH: tl.constexpr):
    tiles = tl.cdiv(end - start, WIDTH)
    past = tile >= tiles
    tile, part = tl.where(past, tile - tiles, tile), part + past.to(tl.int32)
    return tile, part, tl.where(past, end, start), tl.where(past, next_end, end)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    y,
    low,
    b,
    slots,
    tokens,
    y_stride,
    low_stride,
    first_end,
    second_end,
    third_end,
    outputs,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    rows, present, own = _rows(slots, tokens, ROWS)
    # Each part has whole tiles, so this walks past the parts before this tile's own.
    zero = tl.zeros((), tl.int32)
    tile, part, start, end = tl.program_id(0), zero, zero, zero + first_end
    tile, part, start, end = _next_part(tile, part, start, end, second_end, WIDTH)
    tile, part, start, end = _next_part(tile, part, start, end, third_end, WIDTH)
    tile, part, start, end = _next_part(tile, part, start, end, outputs, WIDTH)
    outs = start + tile * WIDTH + tl.arange(0, WIDTH)[None, :]
    places, inside = y + rows * y_stride + outs, present & (outs < end)
    base, low = tl.load(places, inside), low + rows * low_stride + part * RANK
    added = tl.zeros((ROWS, WIDTH), tl.float32)
    # Most tiles have one slot. Outside the loop, its loads go out together with the others.
    slot = tl.load(slots + tl.program_id(1) * ROWS)
    added = _add(added, low, b, slot, own, outs, end, outputs * RANK, RANK, STEP)
    own = tl.where(own == slot, -1, own)
    slot = _next_slot(own, -1)
    while slot < _NONE:
        added = _add(added, low, b, slot, own, outs, end, outputs * RANK, RANK, STEP)
        slot = _next_slot(own, slot)
    tl.store(places, base + added, inside)


@triton.jit(do_not_specialize=["tokens"])
def _expand_gated(
    y,
    low,
    b,
    slots,
    output,
    tokens,
    y_stride,
    low_stride,
    half,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
):
    rows, present, own = _rows(slots, tokens, ROWS)
    outs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    places, inside = y + rows * y_stride + outs, present & (outs < half)
    gate = tl.load(places, inside).to(tl.float32)
    up = tl.load(places + half, inside).to(tl.float32)
    low, up_b, size = low + rows * low_stride, b + half * RANK, 2 * half * RANK
    slot = tl.load(slots + tl.program_id(1) * ROWS)
    gate = _add(gate, low, b, slot, own, outs, half, size, RANK, STEP)
    up = _add(up, low + RANK, up_b, slot, own, outs, half, size, RANK, STEP)
    own = tl.where(own == slot, -1, own)
    slot = _next_slot(own, -1)
    while slot < _NONE:
        gate = _add(gate, low, b, slot, own, outs, half, size, RANK, STEP)
        up = _add(up, low + RANK, up_b, slot, own, outs, half, size, RANK, STEP)
        slot = _next_slot(own, slot)
    # GELU's approximation with tanh, written with a sigmoid.
    opening = 1.5957691216 * gate * (1 + 0.044715 * gate * gate) if GELU else gate
    tl.store(output + rows * half + outs, gate * tl.sigmoid(opening) * up, inside)
