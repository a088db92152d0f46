"""Which running groups to move, when some replicas are left with the tail or a new one has come.

A step takes longer with each sequence, and with each token of their contexts. The unit here is what
one short sequence adds to a step. The ratios are a 7B model's on a Hopper card, and vary little,
since all of them grow with the model.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")

_CONTEXT_TOKENS_PER_UNIT = 2000
_UNITS_PER_PREFILLED_TOKEN = 1.5
# The group stands still while it is handed back and sent again.
_HAND_OVER_UNITS = 4000
# Lengths are long-tailed, so a sample is expected to go on for as long as it has, or this.
_LEAST_EXPECTED_TOKENS = 256
_MOVES_AT_ONCE = 32


class Running(NamedTuple, Generic[K]):
    key: K
    replica: str
    samples: int
    prompt: int
    generated: int
    """For each sample, as is the next."""
    most_left: int
    targets: Collection[str]
    """The replicas that it could go on on."""

    @property
    def weight(self) -> float:
        context = self.prompt + self.samples * self.generated
        return self.samples + context / _CONTEXT_TOKENS_PER_UNIT

    def gain(self, here: float, there: float) -> float:
        """How much sooner it would end. Those that stay behind gain too."""
        steps = min(self.most_left, max(self.generated, _LEAST_EXPECTED_TOKENS))
        prefill = _UNITS_PER_PREFILLED_TOKEN * (self.prompt + self.samples * self.generated)
        return steps * (here - there - self.weight) - prefill - _HAND_OVER_UNITS


def plan_moves(running: Iterable[Running[K]], replicas: Collection[str]) -> list[tuple[K, str]]:
    loads: dict[str, float] = defaultdict(float)
    movable = defaultdict(list)
    for group in running:
        loads[group.replica] += group.weight
        if group.targets:
            movable[group.replica].append(group)
    moves: list[tuple[K, str]] = []
    while movable and replicas and len(moves) < _MOVES_AT_ONCE:
        source, target = max(movable, key=loads.__getitem__), min(replicas, key=loads.__getitem__)
        here, there = loads[source], loads[target]
        able = (group for group in movable[source] if target in group.targets)
        best = max(able, key=lambda group: group.gain(here, there), default=None)
        if best is None or best.gain(here, there) <= 0:
            del movable[source]
            continue
        movable[source].remove(best)
        loads[source], loads[target] = here - best.weight, there + best.weight
        moves.append((best.key, target))
    return moves
