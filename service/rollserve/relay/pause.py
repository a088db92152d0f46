"""A pause of one trainer's requests. The fleet needs none to take a push, and others share it."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollserve.client.asynchronous import AsyncClient
from rollserve.errors import BadRequestError, quote

_GLANCE_SECONDS = 0.1


class Pause:
    def __init__(self, client: AsyncClient, seconds: float) -> None:
        self._client = client
        self._seconds = seconds
        self._open = asyncio.Event()
        self._open.set()
        self._expiry: asyncio.TimerHandle | None = None
        self._running: set[str] = set()

    @property
    def paused(self) -> bool:
        return not self._open.is_set()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[str]:
        """Waits out a pause, and gives the request its id."""
        while self.paused:
            await self._open.wait()
        self._running.add(request_id := uuid.uuid4().hex)
        try:
            yield request_id
        finally:
            self._running.remove(request_id)

    async def begin(self, mode: str) -> None:
        """With `keep`, running requests simply go on: their version stays as it is."""
        if mode not in ("abort", "keep", "wait"):
            raise BadRequestError(f"the mode {quote(mode)} is not abort, keep or wait")
        self.end()
        self._open.clear()
        self._expiry = asyncio.get_running_loop().call_later(self._seconds, self.end)
        while mode != "keep" and self.paused and self._running:
            if mode == "abort":  # Again and again, since one may not have reached the service yet.
                await asyncio.gather(*map(self._client.abort, self._running))
            await asyncio.sleep(_GLANCE_SECONDS)

    def end(self) -> None:
        self._open.set()
        if self._expiry is not None:
            self._expiry.cancel()
