"""The registry's part in full weights: who serves which version, and whose turn it is."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from rollserve.core.policies import BASE, VersionId
from rollserve.core.updates import Move, Placements, UpdatePlan, WeightState
from rollserve.errors import ExpiredError
from rollserve.registry.leases import Leases
from rollserve.registry.members import Members
from rollserve.store.catalog import Catalog


class RollingUpdate:
    def __init__(
        self, catalog: Catalog, members: Members, leases: Leases, on_change: Callable[[], None]
    ) -> None:
        self.plan = UpdatePlan()
        self.placements = Placements()
        self._catalog = catalog
        self._members = members
        self._leases = leases
        self._on_change = on_change

    def check_is_newest(self, version: VersionId) -> None:
        if version != (newest := self._newest()):
            asked = "the base model" if version == BASE else str(version)
            raise ExpiredError(f"{asked} has expired: with full weights, only {newest} is served")

    async def step(self) -> None:
        newest, states, move = self._newest(), self._members.states, None
        # After a restart, a replica that is moving or a rollout that is running may be unheard yet.
        if self._members.complete:
            move = next_move(self.plan.move, states, newest, self._leases.needed(newest))
        placements = place(states, newest)
        plan = UpdatePlan(newest, newest in placements.serving, move)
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


def next_move(
    last: Move | None,
    states: Mapping[str, WeightState],
    newest: VersionId,
    needed: Collection[VersionId],
) -> Move | None:
    """One replica moves at a time. `needed` are the versions that rollouts cannot do without.

    The oldest of those come first, and keep a replica. No rollout can start on them any more, so
    they come to an end, while the newest may be needed for good.
    """
    moves = (Move(replica, each.moving_to) for replica, each in states.items() if each.moving_to)
    if moving := next(moves, None):
        return moving
    if last and last.replica in states and states[last.replica].can_take(last.version):
        return last

    def age(version: VersionId) -> tuple[bool, VersionId]:
        return version == newest, version

    holders = Counter(state.version for state in states.values())

    def keeps(replica: str) -> bool:
        version = states[replica].version
        return version in needed and holders[version] == 1

    for version in [*sorted(set(needed) - holders.keys() - {newest}, key=age), newest]:
        able = [
            replica
            for replica, state in states.items()
            if state.can_take(version)
            and not (keeps(replica) and age(state.version) < age(version))
        ]
        if able:
            # One that nobody needs is the cheapest to take.
            chosen = min(able, key=lambda key: (keeps(key), states[key].version in needed, key))
            return Move(chosen, version)
    return None
