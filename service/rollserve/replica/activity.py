"""How busy a replica has been lately, for its status."""

import time
from collections import deque
from typing import NamedTuple

from prometheus_client.core import Metric

from rollserve.core.status import ReplicaStatus

_WINDOW_SECONDS = 10.0


class _Reading(NamedTuple):
    time: float
    generated: int
    looked_up: float
    cached: float


class Activity:
    def __init__(self) -> None:
        self._engine: dict[str, float] = {}
        self._readings: deque[_Reading] = deque()

    def note_engine(self, metrics: list[Metric]) -> None:
        self._engine = {each.name: each.samples[0].value for each in metrics if each.samples}

    def describe(self, status: ReplicaStatus) -> None:
        counts = (self._engine.get(f"vllm:prefix_cache_{each}", 0) for each in ("queries", "hits"))
        self._readings.append(last := _Reading(time.monotonic(), status.generated_tokens, *counts))
        while len(self._readings) > 1 and last.time - self._readings[1].time >= _WINDOW_SECONDS:
            self._readings.popleft()
        seconds, generated, looked_up, cached = (
            now - before for now, before in zip(last, self._readings[0], strict=True)
        )
        status.tokens_per_second = generated / seconds if seconds else 0.0
        status.cache_hits = cached / looked_up if looked_up else None
        status.cache_used = self._engine.get("vllm:kv_cache_usage_perc")
