"""What passes between the registry and the ingresses and replicas."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollserve.core.jobs import PauseNotice
from rollserve.core.model import ModelCard
from rollserve.core.policies import VersionId
from rollserve.core.status import Wait
from rollserve.core.updates import Placements, UpdatePlan
from rollserve.errors import RollserveError


class LeaseId(NamedTuple):
    request_id: str
    """As `Caller.own` gives it."""
    part: int = 0


def as_given(request_id: str) -> str:
    return request_id.partition("/")[0]


class Origin(NamedTuple):
    """What was asked for, when and by whom."""

    caller: str
    policy: str | None
    priority: int
    started_at: float
    max_open_samples: int | None = None
    """Its key's."""
    hold_seconds: float = 0


class LeaseRequest(NamedTuple):
    """Asks for a lease on what the origin's policy stands for now."""

    id: LeaseId
    origin: Origin
    samples: int
    yields: bool = False


class Release(NamedTuple):
    id: LeaseId


class Lease(NamedTuple):
    version: VersionId | None
    metadata: dict[str, Any]


class Claim(NamedTuple):
    """What one rollout holds."""

    origin: Origin
    versions: frozenset[VersionId]
    samples: int
    """Those that have not finished."""
    needs: VersionId | None = None
    """The version that they need a replica for, unless a pause keeps them from starting."""
    yields: bool = False
    """They give that version up for a newer one."""


@dataclass(frozen=True)
class IngressReport:
    claims: dict[LeaseId, Claim]
    complete: bool
    """The claims are all that it holds, and not only those that have changed."""
    generating: bool
    """Whether it has any rollout that a pause is not holding."""
    pause: PauseNotice
    waiting_samples: int
    metrics: list[Any]
    keys_fault: str | None = None
    oldest_wait: Wait | None = None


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
    out_of_space: frozenset[str] = frozenset()
    """The keys whose episodes get no further turn, since the store is nearly full of theirs."""


class Exchanged(NamedTuple):
    state: FleetState
    answers: list[Lease | RollserveError | None]
    in_step: bool
    """False if the registry needs a complete report: it has restarted, or the leases lapsed."""


@dataclass(frozen=True)
class DesiredState:
    """What a replica hears back."""

    newest: list[VersionId] = field(default_factory=list)
    """Each policy's newest version, in the order that they were pushed."""
    pause: PauseNotice = field(default_factory=PauseNotice)
    plan: UpdatePlan | None = None
    """Only with full weights."""
