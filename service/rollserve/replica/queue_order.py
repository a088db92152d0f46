"""Each sample's place in the engine's own queue, which takes one number for it and never another.

The ingress has shared the fleet already, but a flow that comes later must still overtake what is
queued. This is self-clocked fair queuing: a flow's next samples are placed after its last, by their
tokens over its share, and the clock is the place of the latest sample to start.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rollserve.core import limits
from rollserve.core.jobs import Flow, GroupJob

# With the priority above them, places fit in 63 bits. The clock runs with the engine's tokens.
_PLACE_BITS = 62 - limits.PRIORITY.bit_length()
# Attention is faster over neighbours that share a prompt, so this many of a group have one place.
_NEIGHBOURS = 16
_LIKELY_TOKENS = 512


@dataclass
class QueueOrder:
    _clock: int = 0
    _last: dict[Flow, int] = field(default_factory=dict)
    _groups: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    """By each start of a flow, its open groups."""
    _branches: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    """By the same, how many ways it divides."""

    def open(self, job: GroupJob) -> list[int]:
        """vLLM's priority for each of the job's samples."""
        flow, ways = job.terms.flow, 1
        for end in range(2, len(flow.levels) + 1):
            self._branches[flow[: end - 1]] += not self._groups[flow[:end]]
            self._groups[flow[:end]] += 1
            ways *= self._branches[flow[: end - 1]]
        tokens = min(job.max_tokens, _LIKELY_TOKENS)
        place, ranks = max(self._clock, self._last.get(flow, 0)), []
        for start in range(0, len(job.samples), _NEIGHBOURS):
            count = min(_NEIGHBOURS, len(job.samples) - start)
            place = min(place + int(count * tokens * ways / flow.share), 2**_PLACE_BITS - 1)
            ranks += [(flow.priority << _PLACE_BITS) + place] * count
        self._last[flow] = place
        return ranks

    def note_started(self, rank: int) -> None:
        self._clock = max(self._clock, rank % 2**_PLACE_BITS)

    def close(self, job: GroupJob) -> None:
        flow = job.terms.flow
        for end in range(2, len(flow.levels) + 1):
            if not _count_down(self._groups, flow[:end]):
                _count_down(self._branches, flow[: end - 1])
        if flow.levels not in self._groups:
            del self._last[flow]
        if not self._last:
            self._clock = 0


def _count_down(counts: Counter[tuple[Any, ...]], key: tuple[Any, ...]) -> int:
    counts[key] -= 1
    return counts[key] or counts.pop(key)
