"""The ends of the running samples, kept on the device so that one step can feed the next.

In a step each sample has `width` inputs: its last token, and then its drafts. Each input is a row
of its own to the model. A draft counts if it is the very token that was sampled before it, so
drafts change no sample.
"""

import torch
import triton
import triton.language as tl

from rollserve.core.limits import DRAFTS
from rollserve.engine.kernels.drafts import CONTEXT, Drafter

_WIDEST = tl.constexpr(1 + DRAFTS)
_ROWS = tl.constexpr(64)


def reference(guesses: list[int], sampled: list[int], room: int) -> tuple[list[int], int]:
    """The tokens that a sample gains in a step, and how many of its guesses were right."""
    right = next((at for at, guess in enumerate(guesses) if guess != sampled[at]), len(guesses))
    return sampled[: min(right + 1, room)], right


class Sequences:
    def __init__(self, recent: torch.Tensor, positions: torch.Tensor, scopes: torch.Tensor) -> None:
        """Each sample's last `CONTEXT` tokens, the position of the last, and its drafts' scope."""
        self._tokens, self._scopes = recent, scopes
        self._ends = torch.full_like(positions, CONTEXT.value)
        self._origins = positions - self._ends
        """Added to a row's end, this gives the position of its last token."""

    def keep(self, rows: torch.Tensor) -> None:
        self._tokens, self._scopes = self._tokens[rows], self._scopes[rows]
        self._ends, self._origins = self._ends[rows], self._origins[rows]

    def begin(self, steps: int, drafts: int, limits: torch.Tensor) -> None:
        """Makes room for so many steps. No input at or past a sample's limit is kept."""
        self._width, self._limits, drawn = 1 + drafts, limits, self._ends - CONTEXT.value
        # Without drafts one guess is still made, to see whether they would pay.
        self._guesses = max(1, drafts)
        self._columns = torch.arange(CONTEXT.value + steps * self._width, device=limits.device)
        places = (drawn[:, None] + self._columns).clamp_(max=self._tokens.shape[1] - 1)
        self._tokens = self._tokens.gather(1, places)
        self._origins, self._ends = self._origins + drawn, self._ends - drawn

    def draft(self, drafter: Drafter) -> None:
        drafter.propose(self._tokens, self._ends, self._scopes, self._guesses)

    def feed(self, table: torch.Tensor, page: int, inputs: tuple[torch.Tensor, ...]) -> None:
        """Fills the model's ids, positions, lengths and KV slots. `table` has a row for each."""
        count = len(self._ends) * self._width
        _feed[(triton.cdiv(count, _ROWS.value),)](
            *self._state(), table, table.stride(0), inputs, count, page
        )

    def accept(self, sampled: torch.Tensor) -> torch.Tensor:
        """Takes each input's next token. Gives each sample's tokens gained and guesses right."""
        outcome = sampled.new_empty(rows := len(self._ends), 2)
        _accept[(triton.cdiv(rows, _ROWS.value),)](
            *self._state(), sampled, sampled.stride(0), outcome, rows, self._guesses
        )
        return outcome

    def teach(self, drafter: Drafter) -> None:
        """What was drawn since `begin`."""
        drawn = (self._columns >= CONTEXT.value) & (self._columns < self._ends[:, None])
        drafter.learn(self._tokens, drawn * self._scopes[:, None])

    def _state(self) -> tuple[torch.Tensor | int, ...]:
        tokens = self._tokens
        return tokens, tokens.stride(0), self._ends, self._origins, self._limits, self._width


@triton.jit(do_not_specialize=["stride", "width", "table_stride", "count"])
def _feed(
    tokens,
    stride,
    ends,
    origins,
    limits,
    width,
    table,
    table_stride,
    inputs,
    count,
    PAGE: tl.constexpr,
):
    ids, positions, lengths, slots = inputs
    place = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    used, row = place < count, place // width
    end, limit = tl.load(ends + row, used, 1) + place % width, tl.load(limits + row, used, 1)
    wanted = tl.load(origins + row, used, 0) + end
    position = tl.minimum(wanted, limit - 1)
    page = tl.load(table + place * table_stride + position // PAGE, used, 0).to(tl.int64)
    tl.store(ids + place, tl.load(tokens + row * stride + end - 1, used), used)
    tl.store(positions + place, position, used)
    tl.store(lengths + place, position + 1, used)
    tl.store(slots + place, tl.where(wanted < limit, page * PAGE + position % PAGE, -1), used)


@triton.jit(do_not_specialize=["stride", "width", "sampled_stride", "rows", "guesses"])
def _accept(
    tokens, stride, ends, origins, limits, width, sampled, sampled_stride, outcome, rows, guesses
):
    row, at = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, _WIDEST)[None, :]
    used = row < rows
    end = tl.load(ends + row, used, 0)
    room = tl.load(limits + row, used, 0) - tl.load(origins + row, used, 0) - end
    after, inside = (tokens + row * stride + end)[:, None] + at, used[:, None] & (at < width)
    drawn = tl.load(sampled + (row[:, None] * width + at) * sampled_stride, inside, -1)
    guessed = tl.load(after, inside & (at < guesses), -2)
    right = tl.min(tl.where(drawn == guessed, _WIDEST, at), 1)
    gained = tl.minimum(tl.minimum(right + 1, width), room)
    tl.debug_barrier()  # Several threads read each end.
    tl.store(after, drawn, at < gained[:, None])
    tl.store(ends + row, end + gained, used)
    tl.store(outcome + 2 * row, gained, used)
    tl.store(outcome + 2 * row + 1, right, used)
