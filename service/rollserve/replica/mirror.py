"""One file on this machine that follows the full weights, while the engine goes on serving.

One thread pool writes at a time, and none while the engine reads. `_held` has a part only once that
is whole, so a delta needs just its own patches, and an interrupted version is no harm to the next.
"""

import asyncio
import mmap
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rollserve.core import limits
from rollserve.core.policies import BASE, VersionId
from rollserve.core.tasks import spawn
from rollserve.errors import UnavailableError
from rollserve.store.weights import Reader

OpenReader = Callable[[VersionId], Awaitable[Reader]]


class Mirror:
    def __init__(self, open_reader: OpenReader) -> None:
        self._open_reader = open_reader
        # It has no name, so a replica that is killed leaves nothing on the disk.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._mapped = memoryview(b"")
        self._held: dict[int, str] = {}
        """By part, the last upload that went into it."""
        self._version: VersionId | None = None
        self._task: asyncio.Task[Path | None] | None = None
        self._writing = asyncio.Lock()

    def prepare(self, version: VersionId) -> asyncio.Task[Path | None]:
        """It takes the place of any other version on its way."""
        if self._task is None or version != self._version:
            self._version, self._task = version, spawn(self._follow(version))
            # One that is never waited for has nobody to tell.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._task

    async def file(self, version: VersionId) -> Path | None:
        """Once it is whole and verified. The base model has none."""
        try:
            return await self.prepare(version)
        finally:
            self._version = None

    async def _follow(self, version: VersionId) -> Path | None:
        async with self._writing:
            if version == BASE or not (reader := await self._open_reader(version)).count:
                return None
            try:
                await asyncio.to_thread(self._write, reader, asyncio.current_task())
            except OSError as error:
                raise UnavailableError(f"a replica has no room for {version}: {error}") from None
        return Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def _write(self, reader: Reader, task: Any) -> None:
        if len(self._mapped) != reader.weights.size:
            self._held.clear()
            self._mapped = memoryview(b"")
            self._file.truncate(reader.weights.size)
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), 0))
        with closing(reader.parts(partial(self._write_part, reader))) as parts:
            for _ in parts:
                if task is not self._task:
                    return

    def _write_part(self, reader: Reader, index: int) -> Any:
        """Patches go through the mapping, since writes to one file take turns."""
        start, held = index * limits.PART_BYTES, self._held.pop(index, None)
        own = self._mapped[start : start + limits.PART_BYTES]
        data = reader.part(index, (held, own) if held else None)
        if data is not own and os.pwrite(self._file.fileno(), data, start) != len(data):
            raise OSError("the disk is full")
        if reader.weights.uploads:
            self._held[index] = next(reversed(reader.weights.uploads))
        return data
