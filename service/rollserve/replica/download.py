"""Brings a version's full weights to this machine's disk while the engine goes on serving."""

import asyncio
import hashlib
import os
import tempfile
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from rollserve.core import limits
from rollserve.core.policies import VersionId
from rollserve.core.tasks import spawn
from rollserve.errors import UnavailableError
from rollserve.store.layout import Weights
from rollserve.store.weights import corrupt

FetchPart = Callable[[VersionId, int], Awaitable[tuple[Weights, Any]]]

_PARTS_IN_FLIGHT = 4
_TRIES = 5
_RETRY_SECONDS = 1.0


class Download:
    def __init__(self, version: VersionId, fetch: FetchPart) -> None:
        self.version = version
        self._fetch = fetch
        self._files = ExitStack()
        self._task = spawn(self._run())
        # One that is never waited for has nobody to tell.
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def file(self) -> Path:
        """Once it is whole, and its digest is right."""
        return await self._task

    async def discard(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with suppress(OSError):
            await asyncio.to_thread(self._files.close)

    async def _run(self) -> Path:
        digest = hashlib.sha256()
        weights, data = await self._part(0)
        indices = iter(range(1, limits.part_count(weights.size)))
        coming: deque[asyncio.Task[tuple[Weights, Any]]] = deque()
        try:
            # It has no name, so a replica that is killed leaves nothing on the disk.
            file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            while True:
                for index in islice(indices, _PARTS_IN_FLIGHT - len(coming)):
                    coming.append(spawn(self._part(index)))
                await asyncio.gather(
                    *(asyncio.to_thread(take, data) for take in (file.write, digest.update))
                )
                if not coming:
                    break
                _, data = await coming.popleft()
            file.flush()
        except OSError as error:
            raise UnavailableError(f"a replica has no room for {self.version}: {error}") from None
        finally:
            for task in coming:
                task.cancel()
            await asyncio.gather(*coming, return_exceptions=True)
        if f"sha256:{digest.hexdigest()}" != weights.digest:
            raise corrupt(self.version, weights)
        return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")

    async def _part(self, index: int) -> tuple[Weights, Any]:
        return await AsyncRetrying(
            retry=retry_if_exception_type(UnavailableError),
            stop=stop_after_attempt(_TRIES),
            wait=wait_fixed(_RETRY_SECONDS),
            reraise=True,
        )(self._fetch, self.version, index)
