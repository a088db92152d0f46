"""Guesses a sample's next tokens from what followed the same last tokens before.

The memory is one hash table, in which newer entries replace older ones. A scope is part of every
key, so nothing crosses scopes. The table never depends on the order in which programs run, since
all ranks of a tensor-parallel model must draft the same tokens.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from rollserve.core import limits

CONTEXT = tl.constexpr(limits.DRAFT_CONTEXT)
"""A key is the last 1, 2, 4 or 8 tokens, and the longest that is known wins."""

_LENGTHS = tl.constexpr(4)
_SLOT_BITS = tl.constexpr(22)
# An entry has the rest of its key's hash above its token.
_TOKEN_BITS = tl.constexpr(21)
_TOKEN_MASK = tl.constexpr(2**21 - 1)
_ROWS = tl.constexpr(64)


def reference(learned: Sequence[Sequence[int]], context: Sequence[int]) -> int:
    """The guess after each of `learned` was given to `learn` in turn, in one scope."""
    for length in (8, 4, 2, 1):
        for tokens in reversed(learned):
            places = range(CONTEXT.value, len(tokens))
            if found := [tokens[at] for at in places if tokens[:at][-length:] == context[-length:]]:
                return max(found)
    return 0


class Drafter:
    def __init__(self, device: torch.device) -> None:
        self.table = torch.zeros(2**_SLOT_BITS.value, dtype=torch.int64, device=device)

    def learn(self, tokens: torch.Tensor, scopes: torch.Tensor) -> None:
        """Notes what each token follows. Those of scope 0 are only context, as the first 8 must."""
        for clears in (True, False):
            _learn[(triton.cdiv(tokens.numel(), _ROWS.value),)](
                self.table, tokens, scopes, tokens.numel(), clears
            )

    def learn_ends(
        self,
        texts: torch.Tensor,
        lengths: torch.Tensor,
        slots: torch.Tensor,
        scopes: torch.Tensor,
        count: int,
    ) -> None:
        """Learns the last `count` tokens of the `texts` in these slots."""
        back = torch.arange(-CONTEXT.value - count, 0, device=texts.device)
        places = lengths[slots, None] + back
        tokens = texts[slots[:, None], places.clamp(0)] * (places >= 0)
        self.learn(tokens, scopes[:, None] * ((back >= -count) & (places >= 0)))

    def propose(
        self,
        texts: torch.Tensor,
        lengths: torch.Tensor,
        slots: torch.Tensor,
        scopes: torch.Tensor,
        count: int,
    ) -> torch.Tensor:
        """The next `count` tokens of the `texts` in these slots."""
        guesses = slots.new_empty(rows := len(slots), count, dtype=torch.int32)
        _propose[(triton.cdiv(rows, _ROWS.value),)](
            self.table, texts, texts.stride(0), lengths, slots, scopes, guesses, rows, count
        )
        return guesses


@triton.jit
def _mix(x):
    x = (x ^ (x >> 31)) * 0x2545F4914F6CDD1D
    x = (x ^ (x >> 29)) * 0x369DEA0F31A53F85
    return x ^ (x >> 32)


@triton.jit
def _keys(table, context, ages, scopes):
    """Each row's slots and tags, by length. `ages` says how far back each column of context is."""
    terms = _mix((context.to(tl.int64) + 1) * CONTEXT + ages[None, :])
    within = ages[None, None, :] < (1 << tl.arange(0, _LENGTHS))[None, :, None]
    hashes = _mix(tl.sum(tl.where(within, terms[:, None, :], 0), 2) + scopes[:, None])
    tags = (hashes >> _SLOT_BITS) & (2 ** (63 - _TOKEN_BITS) - 1)
    return table + (hashes & (2**_SLOT_BITS - 1)), tags


@triton.jit(do_not_specialize=["count"])
def _learn(table, tokens, scopes, count, CLEARS: tl.constexpr):
    places, ages = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, CONTEXT)
    scope = tl.load(scopes + places, places < count, 0)
    wanted = (scope != 0)[:, None]
    context = tl.load(tokens + places[:, None] - 1 - ages[None, :], wanted, 0)
    slots, tags = _keys(table, context, ages, scope)
    if CLEARS:
        tl.store(slots, tl.zeros_like(tags), wanted)
    else:
        entries = tags << _TOKEN_BITS | tl.load(tokens + places[:, None], wanted, 0)
        tl.atomic_max(slots, entries, wanted, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "count"])
def _propose(table, texts, stride, lengths, text_slots, scopes, guesses, rows, count):
    row, ages = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, CONTEXT)
    used, longer = row < rows, (tl.arange(0, _LENGTHS) + 1 << _TOKEN_BITS)[None, :]
    scope, own = tl.load(scopes + row, used, 0), tl.load(text_slots + row, used, 0)
    places = tl.load(lengths + own, used, 0)[:, None] - 1 - ages[None, :]
    context = tl.load(texts + own[:, None] * stride + places, places >= 0, 0)
    for place in range(count):
        slots, tags = _keys(table, context, ages, scope)
        entries = tl.load(slots)
        ranked = tl.where(entries >> _TOKEN_BITS == tags, longer | entries & _TOKEN_MASK, 0)
        guess = (tl.max(ranked, 1) & _TOKEN_MASK).to(tl.int32)
        tl.store(guesses + row * count + place, guess, used)
        ages = (ages + 1) % CONTEXT
        context = tl.where(ages[None, :] == 0, guess[:, None], context)
