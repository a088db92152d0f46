"""The linear attention of Qwen3.5: a short convolution, and then the gated delta rule.

The kernels read a step's rows on the device, so one CUDA graph serves any mixture of prefill and
decoding. Rows with one new token must come first.

A head's state is a float32 matrix, and most of a decode step's traffic. So a decode step only reads
it, and appends the token's update to a log in the same KV page. Each eighth step applies the log.
After the matrix, a head's part of the page has a row for each logged key, one for each logged
update, and one with the summed log decays and the log's length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.functional import conv1d, normalize, pad, silu, softplus

TAPS = 4
_TAPS, _LOG = tl.constexpr(TAPS), tl.constexpr(8)
_KEYS, _UPDATES, _SUMS = (tl.constexpr(part * (_LOG.value - 1)) for part in range(3))
EXTRA_ROWS = _SUMS.value + 1
_EXTRA_ROWS = tl.constexpr(EXTRA_ROWS)
# How many rows are worked on side by side, in a step that has a prefill.
_DECODE_LANES, _PREFILL_LANES = 64, 8
# From a search on an H200.
_STEP = {"COLUMNS": 8, "num_warps": 1}
_SCAN = {"COLUMNS": 64, "CHUNK": 16, "num_warps": 4, "num_stages": 2}


class Rows(NamedTuple):
    starts: torch.Tensor
    """Each row's first token in the step, and the last row's end. Rows at the end may be empty."""
    lengths: torch.Tensor
    """Of each whole sequence, after the step."""
    table: torch.Tensor
    block: int
    """A row's state is in the page of its table that its last position falls in."""
    only_decodes: bool


class Weights(NamedTuple):
    taps: torch.Tensor
    log_rates: torch.Tensor
    biases: torch.Tensor


def reference(x: torch.Tensor, b: torch.Tensor, a: torch.Tensor, weights: Weights) -> torch.Tensor:
    """For one whole sequence. `x` has each token's queries, keys and values, with heads of 128."""
    heads, taps = a.shape[1], weights.taps.float()[:, None]
    mixed = silu(conv1d(pad(x.float().T, (TAPS - 1, 0)), taps, groups=len(taps))).T.to(x.dtype)
    mixed = mixed.float().unflatten(1, (-1, 128))
    q, k = normalize(mixed[:, :-heads], dim=-1).chunk(2, 1)
    q, k = (each.repeat_interleave(heads // q.shape[1], 1)[..., None] for each in (q, k))
    decays = (-weights.log_rates.exp() * softplus(a.float() + weights.biases)).exp()
    state, outputs = torch.zeros(heads, 128, 128, device=x.device), []
    for at, (value, beta) in enumerate(zip(mixed[:, -heads:], b.float().sigmoid(), strict=True)):
        state = state * decays[at, :, None, None]
        state = state + beta[:, None, None] * (value[..., None] - state @ k[at]) * k[at].mT
        outputs.append((state @ q[at])[..., 0] * 128**-0.5)
    return torch.stack(outputs)


def attend(
    x: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    weights: Weights,
    cache: tuple[torch.Tensor, torch.Tensor],
    rows: Rows,
    output: torch.Tensor,
) -> None:
    """`cache` has the convolution's last inputs by page, time and channel, and then the states."""
    (recent, states), (_, heads, size) = cache, output.shape
    count, channels = len(rows.lengths), x.shape[1]
    mixed, notes = x.new_empty(x.shape), rows.lengths.new_empty(count, 2)
    gates = b, a, b.stride(0), a.stride(0), weights.log_rates, weights.biases
    pages = rows.lengths, rows.table, rows.table.stride(0), rows.block
    common = rows.starts, count, notes, mixed, states, states.stride(0)
    shape = heads, (channels // size - heads) // 2, size
    inputs = x, x.stride(0), recent, *recent.stride()
    convolving = *common, pages, inputs, weights.taps, channels, size
    lanes = count if rows.only_decodes else min(count, _DECODE_LANES)
    _convolve[(triton.cdiv(channels, 512), lanes, 1)](*convolving, 1, 512)
    _step[(2, heads, lanes)](*common, gates, output, *shape, **_STEP)
    if not rows.only_decodes:
        lanes = min(count, _PREFILL_LANES)
        _convolve[(triton.cdiv(channels, 128), lanes, 8)](*convolving, 16, 128)
        _scan[(size // _SCAN["COLUMNS"], heads, lanes)](*common, gates, output, *shape, **_SCAN)


@triton.jit
def _span(starts, rows, row):
    start = tl.load(starts + row, row < rows, 0)
    return start.to(tl.int64), tl.load(starts + row + 1, row < rows, 0) - start


@triton.jit
def _count_decodes(starts, rows):
    found = tl.zeros((), tl.int32)
    for first in range(0, rows, 512):
        found += tl.sum((_span(starts, rows, first + tl.arange(0, 512))[1] == 1).to(tl.int32))
    return found


@triton.jit
def _earlier(inputs, start, page, places, channels, wanted, continues):
    """The inputs at these places of a row. Those before its start are in its page."""
    x, x_stride, recent, page_stride, time_stride, channel_stride = inputs
    new = tl.load(x + (start + places) * x_stride + channels, wanted & (places >= 0), 0)
    kept = page * page_stride + (places + _TAPS - 1) * time_stride + channels * channel_stride
    return tl.where(places >= 0, new, tl.load(recent + kept, wanted & (places < 0) & continues, 0))


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    starts,
    rows,
    notes,
    mixed,
    states,
    state_stride,
    pages,
    inputs,
    taps,
    width,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """It also counts each log on, and notes for the next kernel the page and the earlier count."""
    lengths, table, table_stride, block = pages
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    row, part = tl.program_id(1), tl.program_id(2)
    if TOKENS > 1:
        row += _count_decodes(starts, rows)
    start, count = _span(starts, rows, row)
    while (count > 1) if TOKENS > 1 else (count == 1):
        length = tl.load(lengths + row)
        page = tl.load(table + row * table_stride + (length - 1) // block).to(tl.int64)
        continues, real = length > count, (channels < width) & (page > 0)
        for at in range(part * TOKENS, count, tl.num_programs(2) * TOKENS):
            places, total = (
                at + tl.arange(0, TOKENS)[:, None],
                tl.zeros((TOKENS, CHANNELS), tl.float32),
            )
            wanted = real & (places < count)
            for tap in tl.static_range(_TAPS):
                back = places + tap + 1 - _TAPS
                given = _earlier(inputs, start, page, back, channels, wanted, continues).to(
                    tl.float32
                )
                total += given * tl.load(taps + channels * _TAPS + tap, channels < width).to(
                    tl.float32
                )
            tl.store(mixed + (start + places) * width + channels, total * tl.sigmoid(total), wanted)
        if part == 0:  # No other part reads the page.
            times = tl.arange(0, _TAPS)[:, None]
            wanted = real & (times < _TAPS - 1)
            last = _earlier(
                inputs, start, page, count + times + 1 - _TAPS, channels, wanted, continues
            )
            counter = states + page * state_stride + (SIZE + _SUMS) * SIZE + _LOG
            logged = tl.minimum(tl.maximum(tl.load(counter).to(tl.int32), 0), _LOG - 1)
            tl.debug_barrier()
            kept = page * inputs[3] + times * inputs[4] + channels * inputs[5]
            tl.store(inputs[2] + kept, last, wanted)
            if tl.program_id(0) == 0:
                grown = tl.where(continues & (count == 1), (logged + 1) % _LOG, 0)
                tl.store(counter, grown.to(tl.float32), page > 0)
                tl.store(notes + 2 * row, page)
                tl.store(notes + 2 * row + 1, tl.where(continues, logged, -1))
        row += tl.num_programs(1)
        start, count = _span(starts, rows, row)


@triton.jit
def _gates(gates, tokens, wanted):
    """The logarithm of each token's decay, and how strongly it writes."""
    b, a, b_stride, a_stride, log_rates, biases = gates
    head = tl.program_id(1)
    x = tl.load(a + tokens * a_stride + head, wanted, 0).to(tl.float32) + tl.load(biases + head).to(
        tl.float32
    )
    soft = tl.where(x < -10, tl.exp(x), tl.maximum(x, 0) + tl.log(1 + tl.exp(-tl.abs(x))))
    beta = tl.sigmoid(tl.load(b + tokens * b_stride + head, wanted, 0).to(tl.float32))
    rate = tl.exp(tl.load(log_rates + head).to(tl.float32))
    return tl.where(wanted, -rate * soft, 0), tl.where(wanted, beta, 0)


@triton.jit
def _read(mixed, tokens, wanted, dims, columns, HEADS, KEY_HEADS, SIZE):
    head = tl.program_id(1)
    token = mixed + tokens * ((2 * KEY_HEADS + HEADS) * SIZE)
    query = token + head // (HEADS // KEY_HEADS) * SIZE + dims
    value = tl.load(token + (2 * KEY_HEADS + head) * SIZE + columns, wanted, 0)
    return (
        tl.load(query, wanted, 0),
        tl.load(query + KEY_HEADS * SIZE, wanted, 0),
        value.to(tl.float32),
    )


@triton.jit
def _apply_log(state, log, logged, dims, columns, SIZE):
    total = tl.load(log + _SUMS * SIZE + logged - 1, logged > 0, 0)
    state *= tl.exp(total)
    for entry in range(logged):
        update = tl.load(log + (_UPDATES + entry) * SIZE + columns)
        update *= tl.exp(total - tl.load(log + _SUMS * SIZE + entry))
        state += update * tl.load(log + (_KEYS + entry) * SIZE + dims)
    return state


@triton.jit(do_not_specialize=["rows"])
def _step(
    starts,
    rows,
    notes,
    mixed,
    states,
    state_stride,
    gates,
    output,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    head, row = tl.program_id(1), tl.program_id(2)
    dims, entries = tl.arange(0, SIZE), tl.arange(0, _LOG)
    token, count = _span(starts, rows, row)
    while count == 1:
        page, logged = tl.load(notes + 2 * row), tl.load(notes + 2 * row + 1)
        matrix = states + page.to(tl.int64) * state_stride + head * (SIZE + _EXTRA_ROWS) * SIZE
        log, held = matrix + SIZE * SIZE, entries < logged
        keys = tl.load(log + (_KEYS + entries[:, None]) * SIZE + dims, held[:, None], 0)
        sums = tl.load(log + _SUMS * SIZE + entries, held, 0)
        q, k, _ = _read(mixed, token, page > 0, dims, dims, HEADS, KEY_HEADS, SIZE)
        q, k = q.to(tl.float32), k.to(tl.float32)
        q, k = q * tl.rsqrt((tl.sum(q * q) + 1e-6) * SIZE), k * tl.rsqrt(tl.sum(k * k) + 1e-6)
        decay, beta = _gates(gates, token, page > 0)
        total, overlap = decay + tl.min(sums), tl.sum(k * q)
        kept, weights = tl.exp(total), tl.exp(total - sums)
        by_key, by_query = tl.sum(keys * k, 1) * weights, tl.sum(keys * q, 1) * weights
        applies = (logged < 0) | (logged == _LOG - 1)
        first = tl.program_id(0) * COLUMNS
        for start in range(first, tl.where(page > 0, SIZE, 0), tl.num_programs(0) * COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            places = matrix + columns[:, None] * SIZE + dims[None, :]
            state = tl.load(places, logged >= 0, 0)
            updates = tl.load(log + (_UPDATES + entries) * SIZE + columns[:, None], held, 0)
            v = _read(mixed, token, page > 0, dims, columns, HEADS, KEY_HEADS, SIZE)[2]
            update = beta * (v - tl.sum(state * k, 1) * kept - tl.sum(updates * by_key, 1))
            found = tl.sum(state * q, 1) * kept + tl.sum(updates * by_query, 1) + update * overlap
            tl.store(output + (token * HEADS + head) * SIZE + columns, found)
            if applies:
                state = _apply_log(state, log, logged, dims[None, :], columns[:, None], SIZE)
                tl.store(places, state * tl.exp(decay) + update[:, None] * k)
            else:
                tl.store(log + (_UPDATES + logged) * SIZE + columns, update)
        if (page > 0) & (first == 0) & ~applies:
            tl.store(log + (_KEYS + logged) * SIZE + dims, k)
            tl.store(log + _SUMS * SIZE + logged, total)
        row += tl.num_programs(2)
        token, count = _span(starts, rows, row)


@triton.jit
def _invert(lower, CHUNK: tl.constexpr):
    """Of the identity plus `lower`, by blocks that double. Its powers would cancel badly."""
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1, tl.where(apart == 1, -lower, 0))
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            inverse -= tl.dot(inverse, tl.dot(tl.where(apart >> level == 1, lower, 0), inverse))
    return inverse


@triton.jit(do_not_specialize=["rows"])
def _scan(
    starts,
    rows,
    notes,
    mixed,
    states,
    state_stride,
    gates,
    output,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A chunk's updates depend on each other linearly, so one triangular solve gives them all."""
    head, row = tl.program_id(1), tl.program_id(2) + _count_decodes(starts, rows)
    dims, places = tl.arange(0, SIZE), tl.arange(0, CHUNK)
    half: tl.constexpr = mixed.dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, count = _span(starts, rows, row)
    while count > 1:
        page, logged = tl.load(notes + 2 * row), tl.load(notes + 2 * row + 1)
        matrix = states + page.to(tl.int64) * state_stride + head * (SIZE + _EXTRA_ROWS) * SIZE
        state = tl.load(matrix + columns * SIZE + dims[:, None], logged >= 0, 0)
        state = _apply_log(state, matrix + SIZE * SIZE, logged, dims[:, None], columns, SIZE)
        for at in range(0, tl.where(page > 0, count, 0), CHUNK):
            tokens, inside = start + at + places, at + places < count
            q, k, v = _read(
                mixed, tokens[:, None], inside[:, None], dims, columns, HEADS, KEY_HEADS, SIZE
            )
            q_scale = tl.rsqrt((tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + 1e-6) * SIZE)
            k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + 1e-6)
            decay, beta = _gates(gates, tokens, inside)
            sums = tl.cumsum(decay)
            since = tl.where(places[:, None] >= places, sums[:, None] - sums, float("-inf"))
            weights, rounded = tl.exp(since) * k_scale, state.to(half)
            lower = tl.dot(k, tl.trans(k)) * weights * (beta * k_scale)[:, None]
            missing = v - tl.dot(k, rounded) * (tl.exp(sums) * k_scale)[:, None]
            updates = tl.dot(_invert(lower, CHUNK), missing * beta[:, None])
            found = tl.dot(q, rounded) * tl.exp(sums)[:, None]
            found = tl.dot((tl.dot(q, tl.trans(k)) * weights).to(half), updates.to(half), found)
            outputs = output + (tokens[:, None] * HEADS + head) * SIZE + columns
            tl.store(outputs, found * q_scale[:, None], inside[:, None])
            total = tl.min(sums)
            updates *= (tl.exp(total - sums) * k_scale)[:, None]
            state = tl.dot(tl.trans(k), updates.to(half), state * tl.exp(total))
        tl.store(matrix + columns * SIZE + dims[:, None], state, page > 0)
        row += tl.num_programs(2)
        start, count = _span(starts, rows, row)
