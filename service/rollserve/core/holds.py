"""Holds on the fleet, on a version and on capacity. Each expires, so a dead trainer keeps none."""

from typing import Literal

from rollserve.core.schema import Output

PauseMode = Literal["wait", "keep", "abort"]


class Pause(Output):
    mode: PauseMode | None = None
    """Absent while the fleet is not paused."""
    expires_at: float | None = None
    settled: bool = False
    """No rollout is generating any more."""


class Pin(Output):
    pin_id: str
    policy: str
    version: int
    expires_at: float
    caller: str = ""
    """The name of the key that made it."""


class PinList(Output):
    pins: list[Pin] = []


class Reservation(Output):
    reservation_id: str
    replicas: int
    expires_at: float


class ReservationList(Output):
    reservations: list[Reservation] = []
