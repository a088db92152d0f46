"""Chooses a burst's steps and drafts, from the load and from how the last bursts went."""

import math
from collections.abc import Sequence

import numpy as np

from rollserve.core.limits import DRAFTS

# Two bursts are in flight at a time, and a new request waits for both.
_BURST_SECONDS = 0.022
_MOST_STEPS = 16
# The host's work is mostly per burst. So as the GPU's mean wait for it goes from the first of these
# to the second, bursts grow to twice their length. One long wait is no sign of a slow host.
_IDLE_SECONDS, _LONGEST_IDLE_SECONDS = (0.0003, 0.001), 0.005
_REMEMBERED_BURSTS = 32
# On a Hopper, multiplying about this many tokens takes as long as reading the weights.
_RIDGE_TOKENS = 256
# The cost is an estimate, so each further draft must gain this much.
_MARGIN = 1.02
_REMEMBERED_GUESSES = 256


class Pace:
    def __init__(self, most_tokens: int, active_share: float) -> None:
        """A step has at most so many tokens, and each token uses that share of the experts."""
        self._most_tokens = most_tokens
        self._active_share = active_share
        self._acceptance = 0.0
        self._seconds_per_cost = _BURST_SECONDS / 4
        self._idle = 0.0

    def choose(self, rows: int, may_draft: bool) -> tuple[int, int]:
        """Steps, and drafts in each."""

        def rate(drafts: int) -> float:
            tokens = sum(self._acceptance**at for at in range(1 + drafts))
            return tokens / self._cost(rows * (1 + drafts)) / _MARGIN**drafts

        widest = max(1, min(1 + DRAFTS, self._most_tokens // rows)) if may_draft else 1
        drafts = max(range(widest), key=rate)
        seconds = _BURST_SECONDS * np.interp(self._idle, _IDLE_SECONDS, (1, 2))
        steps = int(seconds / self._seconds_per_cost / self._cost(rows * (1 + drafts)))
        return min(max(1, steps), _MOST_STEPS), drafts

    def note(self, tokens: int, step_seconds: float, idle: float, right: Sequence[int]) -> None:
        """Both times are the GPU's: of one step, and of its wait before the burst.

        `right[n]` counts the times that just n of a sample's guesses in a step were right.
        """
        self._idle += (min(idle, _LONGEST_IDLE_SECONDS) - self._idle) / _REMEMBERED_BURSTS
        seconds = min(step_seconds, _BURST_SECONDS) / self._cost(tokens)
        self._seconds_per_cost += (seconds - self._seconds_per_cost) / 2
        hits = sum(count * times for count, times in enumerate(right))
        if checked := hits + sum(right[:-1]):
            weight = -math.expm1(-checked / _REMEMBERED_GUESSES)
            self._acceptance += (hits / checked - self._acceptance) * weight

    def _cost(self, tokens: int) -> float:
        """In readings of all the weights."""
        return 1 - (1 - self._active_share) ** tokens + tokens / _RIDGE_TOKENS
