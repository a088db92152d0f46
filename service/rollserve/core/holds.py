"""Holds on the fleet, on a version and on capacity. Each expires, so a dead trainer keeps none."""

import uuid
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt

from rollserve.core import limits
from rollserve.core.policies import check_identifier, check_reference
from rollserve.core.schema import Input, Output

PauseMode = Literal["wait", "keep", "abort"]

_Seconds = Annotated[float, Field(gt=0, le=limits.HOLD_SECONDS)]
_HoldId = Annotated[
    str, AfterValidator(check_identifier), Field(default_factory=lambda: uuid.uuid4().hex)
]


class PauseRequest(Input):
    mode: PauseMode = "wait"
    """Whether running rollouts finish, stand still, or end with what they have."""
    seconds: _Seconds = 600
    """The fleet resumes by itself after this long."""


class Pause(Output):
    mode: PauseMode | None = None
    """Absent while the fleet is not paused."""
    expires_at: float | None = None
    settled: bool = False
    """No rollout is generating any more."""


class PinRequest(Input):
    policy: Annotated[str, AfterValidator(check_reference)]
    """`name@7`, or `name` for the version that is newest now."""
    seconds: _Seconds = 3600
    pin_id: _HoldId
    """Giving a pin's id again replaces that pin."""


class Pin(Output):
    pin_id: str
    policy: str
    version: int
    expires_at: float


class PinList(Output):
    pins: list[Pin] = []


class ReservationRequest(Input):
    replicas: Annotated[StrictInt, Field(ge=1, lt=2**16)]
    seconds: _Seconds = 3600
    reservation_id: _HoldId
    """Giving a reservation's id again replaces that reservation."""


class Reservation(Output):
    reservation_id: str
    replicas: int
    expires_at: float


class ReservationList(Output):
    reservations: list[Reservation] = []
