"""Caps the prefill size during interactive streams, to cut their latency."""

import time
from typing import Any

STEP_TOKENS = 2048
# Whoever has just read a reply may well ask again.
_LINGER_SECONDS = 60.0


class LiveStreams:
    def __init__(self, most_tokens: int, splits_prefill: bool) -> None:
        self._most_tokens = most_tokens
        self._splits_prefill = splits_prefill
        self._requests: list[Any] = []
        self._until = 0.0

    def open(self, request: Any) -> None:
        if self._splits_prefill and request.rollserve.chunk_tokens == 1:
            self._requests.append(request)

    def step_tokens(self, running: int) -> int:
        """The most tokens in the next step. At least half of them are left for prefill."""
        now = time.monotonic()
        if self._requests:
            self._requests = [each for each in self._requests if not each.is_finished()]
            self._until = now + _LINGER_SECONDS
        if now >= self._until:
            return self._most_tokens
        return min(self._most_tokens, max(STEP_TOKENS, 2 * running))
