"""What the SDK needs from a protocol."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from rollserve.core.calls import Call, R
from rollserve.core.results import RolloutEvent

CONNECT_SECONDS = 10.0
CALL_SECONDS = 600.0
# The service sends a heartbeat every ten seconds.
SILENCE_SECONDS = 120.0


class Transport(Protocol):
    """A failure to reach the service, or a reply that is cut short, is an UnavailableError."""

    def stream(self, request: dict[str, Any]) -> AsyncGenerator[RolloutEvent]: ...

    async def call(self, call: Call[R]) -> R: ...

    async def close(self) -> None: ...
