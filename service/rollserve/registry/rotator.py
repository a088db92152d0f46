"""The registry's part in full weights: who serves which version, and whose turn it is."""

from collections.abc import Callable

from rollserve.core import rotation
from rollserve.core.leases import Leases
from rollserve.core.policies import BASE, VersionId
from rollserve.errors import ExpiredError
from rollserve.registry.roster import Roster
from rollserve.store.catalog import Catalog


class Rotator:
    def __init__(
        self, catalog: Catalog, roster: Roster, leases: Leases, on_change: Callable[[], None]
    ) -> None:
        self.turn = rotation.Turn()
        self.placements = rotation.Placements()
        self._catalog = catalog
        self._roster = roster
        self._leases = leases
        self._on_change = on_change

    def check_is_newest(self, version: VersionId) -> None:
        if version != (newest := self._newest()):
            asked = "the base model" if version == BASE else str(version)
            raise ExpiredError(f"{asked} has expired: with full weights, only {newest} is served")

    async def step(self) -> None:
        newest, holdings, move = self._newest(), self._roster.holdings, None
        # After a restart, a replica that is moving or a rollout that is running may be unheard yet.
        if self._roster.complete:
            move = rotation.next_move(self.turn.move, holdings, newest, self._leases.needed(newest))
        placements = rotation.place(holdings, newest)
        turn = rotation.Turn(newest, newest in placements.serving, move)
        if (turn, placements) != (self.turn, self.placements):
            self.turn, self.placements = turn, placements
            self._on_change()

    def _newest(self) -> VersionId:
        return [BASE, *self._catalog.newest_versions()][-1]
