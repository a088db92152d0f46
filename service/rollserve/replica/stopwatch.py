"""Divides a group's time on a replica. The engine core shares this host's monotonic clock."""

import time
from collections import Counter

from rollserve.core.jobs import Chunk, Spent


class Stopwatch:
    def __init__(self) -> None:
        self._loading_at: float | None = None
        self._loaded_at: float | None = None
        self._first_token_at: float | None = None
        self._prefill = 0.0
        self._preemptions: Counter[int] = Counter()

    def note_loading(self) -> None:
        self._loading_at = time.monotonic()

    def note_loaded(self) -> None:
        self._loaded_at = time.monotonic()

    def note_chunk(self, chunk: Chunk) -> None:
        if self._first_token_at is None:
            self._first_token_at = now = time.monotonic()
            self._prefill = now - (chunk.scheduled_at or self._loaded_at or now)
        if chunk.preemptions:
            self._preemptions[chunk.index] = chunk.preemptions

    def read(self) -> Spent:
        now = time.monotonic()
        loading = (self._loaded_at or now) - (self._loading_at or now)
        decode = now - (self._first_token_at or now)
        return Spent(loading, self._prefill, decode, self._preemptions.total())
