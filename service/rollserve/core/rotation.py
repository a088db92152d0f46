"""With full weights a replica holds one version. This decides whose turn it is to change."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rollserve.core.policies import BASE, VersionId
from rollserve.core.results import ErrorInfo


class Failure(NamedTuple):
    version: VersionId
    error: ErrorInfo


@dataclass(frozen=True)
class Holding:
    """What a replica says of itself."""

    version: VersionId = BASE
    moving_to: VersionId | None = None
    closed: bool = False
    """It has the next weights at hand, and takes no groups until they are in."""
    failure: Failure | None = None
    """What it could not fetch just now."""

    def failed_at(self, version: VersionId) -> bool:
        return self.failure is not None and self.failure.version == version

    def can_take(self, version: VersionId) -> bool:
        return self.version != version and not self.failed_at(version)


class Move(NamedTuple):
    replica: str
    version: VersionId


@dataclass(frozen=True)
class Turn:
    """What replicas hear."""

    newest: VersionId = BASE
    newest_is_served: bool = False
    move: Move | None = None


@dataclass(frozen=True)
class Placements:
    """What ingresses hear."""

    newest: VersionId = BASE
    serving: dict[VersionId, frozenset[str]] = field(default_factory=dict)
    failures: dict[VersionId, ErrorInfo] = field(default_factory=dict)
    """The versions that no replica could fetch."""


def place(holdings: Mapping[str, Holding], newest: VersionId) -> Placements:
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
    holdings: Mapping[str, Holding],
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
