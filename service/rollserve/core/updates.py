"""With full weights a replica holds one version. These types say which, and what is next."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rollserve.core.policies import BASE, VersionId
from rollserve.core.results import ErrorInfo


class Failure(NamedTuple):
    version: VersionId
    error: ErrorInfo


@dataclass(frozen=True)
class WeightState:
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


@dataclass(frozen=True)
class UpdatePlan:
    """What replicas hear."""

    newest: VersionId = BASE
    newest_is_served: bool = False
    moves: dict[str, VersionId] = field(default_factory=dict)
    """By replica, the version that it should take now."""


@dataclass(frozen=True)
class Placements:
    """What ingresses hear."""

    newest: VersionId = BASE
    serving: dict[VersionId, frozenset[str]] = field(default_factory=dict)
    failures: dict[VersionId, ErrorInfo] = field(default_factory=dict)
    """The versions that no replica could fetch."""
