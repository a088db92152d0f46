"""Finds what min_p, top_k and top_p keep of each row of logits, without sorting it.

Order a row's tokens by logit, and equal ones by id. Each rule keeps a start of that order, so what
is kept has a last token, its *cut*. The cut's logit is found two bits at a time, and then its id.
"""

import torch
import triton
import triton.language as tl

# The columns of a table of settings, which has a row for each row of logits.
TEMPERATURE, MIN_P, TOP_K, TOP_P, SETTINGS = map(tl.constexpr, range(5))

# How many leading bits of a float32 can differ between two logits.
_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}
_BLOCK = 8192


def reference(logits: torch.Tensor, settings: torch.Tensor, truncates: bool = True) -> torch.Tensor:
    """Each token's logprob. At temperature 0 nothing is scaled."""
    temperature, min_p, top_k, top_p = settings.double().T[..., None]
    scaled = logits.double() / temperature.where(temperature > 0, 1)
    if not truncates:
        return scaled.log_softmax(-1)
    ordered, ids = scaled.sort(descending=True, stable=True)
    ordered[ordered < ordered[:, :1] + min_p.log()] = -torch.inf
    ordered[(torch.arange(ids.shape[1], device=ids.device) >= top_k) & (top_k > 0)] = -torch.inf
    chances = ordered.softmax(-1)
    ordered[(chances.cumsum(-1) - chances >= top_p) & (top_p < 1)] = -torch.inf
    return scaled.scatter(-1, ids, ordered.log_softmax(-1))


def find_cuts(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """For each row, the cut's logit and id, both in float32."""
    rows, vocab = logits.shape
    cuts = logits.new_empty(rows, 2, dtype=torch.float32)
    bits = _BITS[logits.dtype]
    _find_cut[(rows,)](logits, settings, cuts, logits.stride(0), vocab, bits, _BLOCK, num_warps=16)
    return cuts


def list_kept(
    logits: torch.Tensor, cuts: torch.Tensor, rows: torch.Tensor, most: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each of these `rows`, the first `most` ids that may be sampled, and how many may."""
    ids = logits.new_empty(len(rows), most, dtype=torch.int32)
    sizes, vocab = ids.new_empty(len(rows)), logits.shape[1]
    given = logits, cuts, rows, ids, sizes, logits.stride(0), vocab, most
    _list[(len(rows),)](*given, _BLOCK, num_warps=16)
    return ids, sizes


@triton.jit
def is_kept(x, ids, cut, last):
    """NaN is kept, so that it shows in the logprob."""
    return ~((x < cut) | ((x == cut) & (ids > last)))


@triton.jit
def _read(row, start, vocab, BLOCK: tl.constexpr):
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < vocab, float("-inf")).to(tl.float32), ids


@triton.jit
def _weigh(x, top, scale, BY_MASS: tl.constexpr):
    return tl.exp((x - top) * scale) if BY_MASS else tl.full(x.shape, 1.0, tl.float32)


@triton.jit
def _logit(key, BITS: tl.constexpr):
    """Keys count up through the floats that have only `BITS` bits."""
    half = tl.full((), 1, tl.int64) << (BITS - 1)
    bits = tl.where(key >= half, key - half, 2 * half - 1 - key) << (32 - BITS)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _search(
    row, vocab, top, scale, target, BY_MASS: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
):
    """The cut at which the tokens' count, or their mass, reaches `target`."""
    key, above = tl.zeros((), tl.int64), tl.zeros((), tl.float32)
    for turn in range(BITS // 2):
        step = tl.full((), 1, tl.int64) << (BITS - 2 - 2 * turn)
        low, middle = _logit(key + step, BITS), _logit(key + 2 * step, BITS)
        high = _logit(key + 3 * step, BITS)
        lows = tl.zeros((BLOCK,), tl.float32)
        middles, highs = lows, lows
        for start in range(0, vocab, BLOCK):
            x, _ = _read(row, start, vocab, BLOCK)
            weights = _weigh(x, top, scale, BY_MASS)
            lows += tl.where(x >= low, weights, 0)
            middles += tl.where(x >= middle, weights, 0)
            highs += tl.where(x >= high, weights, 0)
        one, two, three = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        key += step * tl.where(three >= target, 3, tl.where(two >= target, 2, one >= target))
        above = tl.where(three < target, three, above)
        above = tl.where(one < target, one, tl.where(two < target, two, above))
    cut = _logit(key, BITS)
    ties = tl.maximum(tl.ceil((target - above) / _weigh(cut, top, scale, BY_MASS)), 1)
    last = vocab + tl.zeros((), tl.int32)
    for start in range(0, vocab, BLOCK):
        if ties > 0:
            x, ids = _read(row, start, vocab, BLOCK)
            tied = (x == cut).to(tl.int32)
            here = tl.sum(tied)
            if here >= ties:
                last = tl.min(tl.where(tl.cumsum(tied) >= ties, ids, vocab))
            ties -= here
    return cut, last


@triton.jit
def _tighter(cut, last, other, other_last):
    replaces = (other > cut) | ((other == cut) & (other_last < last))
    return tl.where(replaces, other, cut), tl.where(replaces, other_last, last)


@triton.jit
def _find_cut(logits, settings, cuts, stride, vocab, BITS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row, own = logits + index.to(tl.int64) * stride, settings + index * SETTINGS
    temperature, min_p = tl.load(own + TEMPERATURE), tl.load(own + MIN_P)
    top_k, top_p = tl.load(own + TOP_K), tl.load(own + TOP_P)
    scale = 1 / tl.where(temperature > 0, temperature, 1)
    cut, last = tl.full((), float("-inf"), tl.float32), vocab + tl.zeros((), tl.int32)
    top = cut
    if (min_p > 0) | (top_p < 1):
        tops = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, vocab, BLOCK):
            tops = tl.maximum(tops, _read(row, start, vocab, BLOCK)[0])
        top = tl.max(tops)
        cut = tl.where(min_p > 0, top + tl.log(min_p) / scale, cut)
    if top_k > 0:
        other, other_last = _search(row, vocab, top, scale, top_k, False, BITS, BLOCK)
        cut, last = _tighter(cut, last, other, other_last)
    if top_p < 1:
        masses = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, vocab, BLOCK):
            x, ids = _read(row, start, vocab, BLOCK)
            masses += tl.where(is_kept(x, ids, cut, last), _weigh(x, top, scale, True), 0)
        target = tl.maximum(top_p * tl.sum(masses), 1)  # The likeliest token weighs 1.
        other, other_last = _search(row, vocab, top, scale, target, True, BITS, BLOCK)
        cut, last = _tighter(cut, last, other, other_last)
    tl.store(cuts + 2 * index, cut)
    tl.store(cuts + 2 * index + 1, last.to(tl.float32))


@triton.jit
def _list(logits, cuts, rows, out, sizes, stride, vocab, most, BLOCK: tl.constexpr):
    row, size = tl.load(rows + tl.program_id(0)), tl.zeros((), tl.int32)
    cut, last = tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1)
    for start in range(0, vocab, BLOCK):
        x, ids = _read(logits + row * stride, start, vocab, BLOCK)
        kept = (is_kept(x, ids, cut, last) & (x != float("-inf"))).to(tl.int32)
        if tl.sum(kept) > 0:
            places = size + tl.cumsum(kept) - 1
            tl.store(out + tl.program_id(0) * most + places, ids, (kept > 0) & (places < most))
            size += tl.sum(kept)
    tl.store(sizes + tl.program_id(0), size)
