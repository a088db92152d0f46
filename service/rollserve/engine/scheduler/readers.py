"""Keeps prefill steps short while people read: a new chat waits for three, and a token for one."""

import time
from typing import Any

from rollserve.engine.translate import CHUNK_TOKENS_ARGUMENT

STEP_TOKENS = 2048
# Whoever has just read a reply may well ask again.
_LINGER_SECONDS = 60.0


class Readers:
    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._requests: list[Any] = []
        self._until = 0.0

    def open(self, request: Any) -> None:
        if (request.sampling_params.extra_args or {}).get(CHUNK_TOKENS_ARGUMENT) == 1:
            self._requests.append(request)

    def step_tokens(self, running: int) -> int:
        """It leaves prefill half of a step or more."""
        now = time.monotonic()
        if self._requests:
            self._requests = [each for each in self._requests if not each.is_finished()]
            self._until = now + _LINGER_SECONDS
        if now >= self._until:
            return self._most_tokens
        return min(self._most_tokens, max(STEP_TOKENS, 2 * running))
