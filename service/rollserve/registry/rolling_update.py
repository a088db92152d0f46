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
        self, catalog: Catalog, roster: Members, leases: Leases, on_change: Callable[[], None]
    ) -> None:
        self.turn = UpdatePlan()
        self.placements = Placements()
        self._catalog = catalog
        self._members = roster
        self._leases = leases
        self._on_change = on_change

    def check_is_newest(self, version: VersionId) -> None:
        if version != (newest := self._newest()):
            asked = "the base model" if version == BASE else str(version)
            raise ExpiredError(f"{asked} has expired: with full weights, only {newest} is served")

    async def step(self) -> None:
        newest, holdings, move = self._newest(), self._members.holdings, None
        # After a restart, a replica that is moving or a rollout that is running may be unheard yet.
        if self._members.complete:
            move = next_move(self.turn.move, holdings, newest, self._leases.needed(newest))
        placements = place(holdings, newest)
        turn = UpdatePlan(newest, newest in placements.serving, move)
        if (turn, placements) != (self.turn, self.placements):
            self.turn, self.placements = turn, placements
            self._on_change()

    def _newest(self) -> VersionId:
        return [BASE, *self._catalog.newest_versions()][-1]


def place(holdings: Mapping[str, WeightState], newest: VersionId) -> Placements:
    serving = defaultdict(set)
    for replica, holding in holdings.items():
        if not holding.closed:
            serving[holding.version].add(replica)
    failures = dict(filter(None, (holding.failure for holding in holdings.values())))
    return Placements(
        newest,
        {version: frozenset(replicas) for version, replicas in serving.items()},
        {
            version: error
            for version, error in failures.items()
            if all(holding.failed_at(version) for holding in holdings.values())
        },
    )


def next_move(
    last: Move | None,
    holdings: Mapping[str, WeightState],
    newest: VersionId,
    needed: Collection[VersionId],
) -> Move | None:
    """One replica moves at a time. `needed` are the versions that rollouts cannot do without.

    The oldest of those come first, and keep a replica. No rollout can start on them any more, so
    they come to an end, while the newest may be needed for good.
    """
    moves = (Move(replica, each.moving_to) for replica, each in holdings.items() if each.moving_to)
    if moving := next(moves, None):
        return moving
    if last and last.replica in holdings and holdings[last.replica].can_take(last.version):
        return last

    def age(version: VersionId) -> tuple[bool, VersionId]:
        return version == newest, version

    holders = Counter(holding.version for holding in holdings.values())

    def keeps(replica: str) -> bool:
        version = holdings[replica].version
        return version in needed and holders[version] == 1

    for version in [*sorted(set(needed) - holders.keys() - {newest}, key=age), newest]:
        able = [
            replica
            for replica, holding in holdings.items()
            if holding.can_take(version)
            and not (keeps(replica) and age(holding.version) < age(version))
        ]
        if able:
            # One that nobody needs is the cheapest to take.
            chosen = min(able, key=lambda key: (keeps(key), holdings[key].version in needed, key))
            return Move(chosen, version)
    return None
