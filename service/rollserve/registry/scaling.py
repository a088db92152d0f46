"""How many replicas the fleet should have: more at once, and fewer only after a quiet time."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    min_replicas: int
    max_replicas: int
    sequences_per_replica: float
    idle_seconds: float


class Scaler:
    """Wants the most replicas that were needed at any moment of the last idle time."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._needed_at: dict[int, float] = {}

    def decide(self, rules: Rules, present: int, samples: int, reserved: int) -> int:
        now = self._clock()
        if not self._needed_at:
            # Nothing is known of the past, so what is there may have been needed a moment ago.
            self._needed_at[present] = now
        needed = max(reserved, int(-(-samples // rules.sequences_per_replica)))
        self._needed_at[min(needed, rules.max_replicas)] = now
        recent = (count for count, at in self._needed_at.items() if now - at <= rules.idle_seconds)
        return min(rules.max_replicas, max(rules.min_replicas, *recent))
