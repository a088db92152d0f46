"""What passes between the registry and the ingresses and replicas."""

from dataclasses import dataclass, field
from typing import Any

from rollserve.core.jobs import PauseNotice
from rollserve.core.model import ModelCard
from rollserve.core.policies import VersionId
from rollserve.core.updates import Placements, UpdatePlan


@dataclass(frozen=True, slots=True)
class LeaseRequest:
    """Asks for a rollout's lease on what `policy` stands for now."""

    request_id: str
    policy: str | None
    samples: int
    yields: bool = False


@dataclass(frozen=True, slots=True)
class Release:
    request_id: str


@dataclass(frozen=True, slots=True)
class Lease:
    version: VersionId | None
    metadata: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Claim:
    """What one rollout holds."""

    versions: frozenset[VersionId]
    samples: int
    """Those that have not finished."""
    draws_on: VersionId | None = None
    """The version that they need a replica for, unless a pause keeps them from starting."""
    yields: bool = False
    """They give that version up for a newer one."""


@dataclass(frozen=True)
class IngressReport:
    claims: dict[str, Claim]
    drawing: bool
    """Whether it has any rollout that a pause is not holding."""
    pause: PauseNotice
    waiting_samples: int
    metrics: list[Any]


@dataclass(frozen=True)
class FleetState:
    """What an ingress hears back."""

    card: ModelCard | None = None
    """Absent until the first replica has started."""
    pause: PauseNotice = field(default_factory=PauseNotice)
    may_sleep: bool = False
    """The fleet may have no replica, and a rollout then wakes one."""
    ingresses: int = 1
    placements: Placements | None = None
    """Only with full weights."""
    aborts: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class DesiredState:
    """What a replica hears back."""

    newest: list[VersionId] = field(default_factory=list)
    """Each policy's newest version, in the order that they were pushed."""
    pause: PauseNotice = field(default_factory=PauseNotice)
    turn: UpdatePlan | None = None
    """Only with full weights."""
