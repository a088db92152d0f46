"""The registry's part in full weights: who serves which version, and whose turn it is."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from rollserve.core.policies import BASE, VersionId
from rollserve.core.updates import Placements, UpdatePlan, WeightState
from rollserve.errors import ExpiredError
from rollserve.registry.leases import Leases
from rollserve.registry.members import Members
from rollserve.store.catalog import Catalog

# A busy replica waits while one in this many is updating. An idle one never waits.
_BUSY_SHARE = 4


class RollingUpdate:
    def __init__(
        self,
        catalog: Catalog,
        members: Members,
        leases: Leases,
        seats: Callable[[], int],
        on_change: Callable[[], None],
    ) -> None:
        self.plan = UpdatePlan()
        self.placements = Placements()
        self._catalog = catalog
        self._members = members
        self._leases = leases
        self._seats = seats
        self._on_change = on_change

    def check_is_newest(self, version: VersionId) -> None:
        if version != (newest := self._newest()):
            asked = "the base model" if version == BASE else str(version)
            raise ExpiredError(f"{asked} has expired: with full weights, only {newest} is served")

    def step(self) -> None:
        newest, states, moves = self._newest(), self._members.states, {}
        # After a restart, a replica that is moving or a rollout that is running may be unheard yet.
        if self._members.complete:
            loads = {key: each.running_samples for key, each in self._members.replicas.items()}
            needed = self._leases.needed(newest)
            moves = next_moves(
                self.plan.moves,
                states,
                loads,
                newest,
                needed,
                self._seats(),
                self._leases.is_most_urgent(newest),
            )
        placements = place(states, newest)
        plan = UpdatePlan(newest, newest in placements.serving, moves)
        if (plan, placements) != (self.plan, self.placements):
            self.plan, self.placements = plan, placements
            self._on_change()

    def _newest(self) -> VersionId:
        return [BASE, *self._catalog.newest_versions()][-1]


def place(states: Mapping[str, WeightState], newest: VersionId) -> Placements:
    serving = defaultdict(set)
    for replica, state in states.items():
        if not state.closed:
            serving[state.version].add(replica)
    failures = dict(filter(None, (state.failure for state in states.values())))
    return Placements(
        newest,
        {version: frozenset(replicas) for version, replicas in serving.items()},
        {
            version: error
            for version, error in failures.items()
            if all(state.failed_at(version) for state in states.values())
        },
    )


def next_moves(
    last: Mapping[str, VersionId],
    states: Mapping[str, WeightState],
    loads: Mapping[str, int],
    newest: VersionId,
    needed: Mapping[VersionId, int],
    seats: int,
    newest_first: bool = False,
) -> dict[str, VersionId]:
    """By replica, the version to take. `needed` is as `Leases.needed` gives it."""
    moves = {key: to for key, to in last.items() if key in states and states[key].can_take(to)}
    moves |= {key: state.moving_to for key, state in states.items() if state.moving_to}
    holders = Counter(moves.get(key, state.version) for key, state in states.items())
    quotas = _quotas(holders, newest, needed, seats, newest_first)
    busy = {key: bool(loads.get(key)) or state.version in needed for key, state in states.items()}
    turns = max(1, len(states) // _BUSY_SHARE) - len(moves)
    for version, quota in quotas.items():
        for key in sorted(states, key=lambda key: (busy[key], loads.get(key, 0), key)):
            own = states[key].version
            spare = key not in moves and holders[own] > quotas.get(own, 0)
            may = states[key].can_take(version) and (turns > 0 or not busy[key])
            if spare and may and holders[version] < quota:
                moves[key], turns = version, turns - 1
                holders.update({version: 1, own: -1})
    return moves


def _quotas(
    holders: Counter[VersionId],
    newest: VersionId,
    needed: Mapping[VersionId, int],
    seats: int,
    newest_first: bool,
) -> dict[VersionId, int]:
    """How many replicas each version should have.

    Older ones come first, with one each. No rollout can start on them any more, so they come to an
    end, while the newest may be needed for good. They keep further replicas that they can fill,
    up to their share of all open samples. With `newest_first`, one is left for the newest.
    """
    older = sorted(version for version, samples in needed.items() if samples and version != newest)
    quotas = dict.fromkeys(older[: max(0, holders.total() - newest_first)], 1)
    left = holders.total() - len(quotas)
    for version in quotas:
        share = holders.total() * needed[version] // sum(needed.values())
        wanted = min(holders[version], math.ceil(needed[version] / seats), share)
        more = max(0, min(wanted - 1, left - bool(needed.get(newest))))
        quotas[version], left = 1 + more, left - more
    return quotas | {newest: left}
