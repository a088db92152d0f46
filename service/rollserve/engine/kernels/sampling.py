"""Samples a token and takes its logprob in one pass over the logits.

The pass gives each block of the vocabulary its largest logit and its mass. Gumbel noise then picks
a block, and a token in it. That noise depends only on the seed, the position and the block or
token, so a sample stays the same wherever it runs.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from rollserve.engine.kernels import truncation
from rollserve.engine.kernels.truncation import SETTINGS, TEMPERATURE, is_kept

# Another size would give each seed other tokens.
_BLOCK = tl.constexpr(4096)
# Stands for a masked token's logit, so that it still ranks above the places past the vocabulary.
_MASKED = tl.constexpr(-3e38)
_OF_BLOCKS, _OF_TOKENS = tl.constexpr(0), tl.constexpr(1)
# The reference works in float64, so it takes only so many rows at once.
_REFERENCE_ROWS = 32
_WORD = 2**32 - 1


def reference(
    logits: torch.Tensor,
    settings: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    truncates: bool,
    likeliest: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`sample` in PyTorch, with the same noise. It also serves where no kernel runs."""
    pieces = (each.split(_REFERENCE_ROWS) for each in (logits, settings, seeds, positions))
    draw = partial(_draw, truncates=truncates, likeliest=likeliest)
    drawn = map(draw, *pieces)
    ids, logprobs = map(torch.cat, zip(*drawn, strict=True))
    return ids.int(), logprobs.float()


def _draw(logits, settings, seeds, positions, truncates, likeliest):
    logprobs = truncation.reference(logits, settings, truncates)
    size = min(_BLOCK.value, vocab := logits.shape[1])
    padded = torch.nn.functional.pad(logprobs, (0, -vocab % size), value=-torch.inf)
    by_block, ids = padded.unflatten(1, (-1, size)), torch.arange(size, device=logits.device)
    if (count := by_block.shape[1]) > 1:
        noise = _noise(seeds, positions, ids[:count], _OF_BLOCKS.value)
        ids = (by_block.logsumexp(2) + noise).argmax(1, keepdim=True) * size + ids
    ids = ids.expand(len(logits), size)
    scores = padded.gather(1, ids) + _noise(seeds, positions, ids, _OF_TOKENS.value)
    drawn = ids.gather(1, scores.argmax(1, keepdim=True))
    drawn = drawn.where(settings[:, :1] > 0, logits.argmax(1, keepdim=True))
    if likeliest:
        ranked = logits.sort(descending=True, stable=True).indices
        drawn = torch.cat([drawn, ranked[:, :likeliest]], 1)
    return drawn, logprobs.gather(1, drawn)


def _noise(seeds, positions, indices, stream):
    """Gumbel noise from ten rounds of Philox 4x32, whose products wrap around in 64 bits."""
    low_key, high_key = seeds[:, None] & _WORD, seeds[:, None] >> 32 & _WORD
    a, b, c, d = indices, positions[:, None].long(), torch.full_like(low_key, stream), 0
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (right >> 32 ^ b ^ low_key) & _WORD, (left >> 32 ^ d ^ high_key) & _WORD
        b, d, low_key, high_key = right, left, low_key + 0x9E3779B9, high_key + 0xBB67AE85
    chance = (a.double() + ((b & _WORD).double() + 0.5) * 2.0**-32) * 2.0**-32
    return -(-torch.log1p(-chance)).log()


def sample(
    logits: torch.Tensor,
    settings: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    cuts: torch.Tensor | None,
    likeliest: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and logprobs. Each row has the sampled token's, and then those of the likeliest."""
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, _BLOCK.value)
    sums = logits.new_empty(rows, blocks, 2, dtype=torch.float32)
    ids = logits.new_empty(rows, 1 + likeliest, dtype=torch.int32)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    common = logits, settings, cuts, sums, logits.stride(0), vocab
    _sum_block[(rows, blocks)](*common)
    padded = triton.next_power_of_2(blocks)
    _pick[(rows,)](*common, seeds, positions, ids, logprobs, likeliest, padded, num_warps=8)
    return ids, logprobs


@triton.jit
def _read(logits, cuts, stride, vocab, block):
    """A block of this program's row: its logits, its ids, and which of them may be sampled."""
    row, ids = tl.program_id(0), block * _BLOCK + tl.arange(0, _BLOCK)
    x = tl.load(logits + row.to(tl.int64) * stride + ids, ids < vocab, float("-inf")).to(tl.float32)
    kept = x != float("-inf")
    if cuts is not None:
        kept &= is_kept(x, ids, tl.load(cuts + 2 * row), tl.load(cuts + 2 * row + 1))
    return tl.where((x < _MASKED) & (ids < vocab), _MASKED, x), ids, kept


@triton.jit
def _scale(settings):
    temperature = tl.load(settings + tl.program_id(0) * SETTINGS + TEMPERATURE)
    return 1 / tl.where(temperature > 0, temperature, 1), temperature > 0


@triton.jit
def _gumbel(seed, position, indices, stream):
    zeros = tl.zeros_like(indices)
    high, low, _, _ = tl.philox(seed, indices, zeros + position, zeros + stream, zeros)
    # An unlikely token wins only with a tiny `chance`, so that has 64 bits and is never 1 - x.
    chance = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    series = chance * (1 + chance * (1 / 2 + chance / 3))
    return -tl.log(tl.where(chance < 0.01, series, -tl.log(tl.maximum(1 - chance, 2.0**-25))))


@triton.jit
def _sum_block(logits, settings, cuts, sums, stride, vocab):
    x, _, kept = _read(logits, cuts, stride, vocab, tl.program_id(1))
    top, own = tl.max(x), sums + 2 * (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    tl.store(own, top)
    tl.store(own + 1, tl.sum(tl.where(kept, tl.exp((x - top) * _scale(settings)[0]), 0)))


@triton.jit(do_not_specialize=["likeliest"])
def _pick(
    logits,
    settings,
    cuts,
    sums,
    stride,
    vocab,
    seeds,
    positions,
    out_ids,
    out_logprobs,
    likeliest,
    BLOCKS: tl.constexpr,
):
    row, blocks, count = tl.program_id(0), tl.arange(0, BLOCKS), tl.cdiv(vocab, _BLOCK)
    scale, random = _scale(settings)
    seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.int32)
    tops = tl.load(sums + 2 * (row * count + blocks), blocks < count, float("-inf"))
    masses = tl.load(sums + 2 * (row * count + blocks) + 1, blocks < count, 0)
    top = tl.max(tops)
    log_masses = (tops - top) * scale + tl.log(masses)
    log_total = tl.log(tl.sum(tl.exp(log_masses)))

    scores = tl.where(random, log_masses + _gumbel(seed, position, blocks, _OF_BLOCKS), tops)
    x, ids, kept = _read(logits, cuts, stride, vocab, tl.minimum(tl.argmax(scores, 0), count - 1))
    logprobs = tl.where(kept, (x - top) * scale - log_total, float("-inf"))
    chosen = tl.argmax(tl.where(random, logprobs + _gumbel(seed, position, ids, _OF_TOKENS), x), 0)
    out = row * (1 + likeliest)
    _give(out_ids + out, out_logprobs + out, chosen, ids, logprobs, vocab)

    last_logit, last_id = tl.full((), float("inf"), tl.float32), tl.zeros((), tl.int32)
    for place in range(out + 1, out + 1 + likeliest):
        block = tl.minimum(tl.argmax(tops, 0), count - 1)
        x, ids, kept = _read(logits, cuts, stride, vocab, block)
        logprobs = tl.where(kept, (x - top) * scale - log_total, float("-inf"))
        x = tl.where(is_kept(x, ids, last_logit, last_id), float("-inf"), x)
        last_logit, chosen = tl.max(x, 0, return_indices=True)
        last_id = block * _BLOCK + chosen
        _give(out_ids + place, out_logprobs + place, chosen, ids, logprobs, vocab)
        tops = tl.where(blocks == block, tl.max(tl.where(ids == last_id, float("-inf"), x)), tops)


@triton.jit
def _give(out_id, out_logprob, chosen, ids, logprobs, vocab):
    """Even a row of NaN gives an id inside the vocabulary, since the next step reads it."""
    lanes = tl.zeros_like(ids)
    tl.store(out_id + lanes, tl.minimum(ids, vocab - 1), tl.arange(0, _BLOCK) == chosen)
    tl.store(out_logprob + lanes, logprobs, tl.arange(0, _BLOCK) == chosen)
