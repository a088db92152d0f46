"""Decides which versions a replica holds. vLLM's own eviction ignores running requests."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from rollserve.core.policies import VersionId
from rollserve.core.tasks import spawn

A = TypeVar("A")


@dataclass
class _Slot(Generic[A]):
    adapter: asyncio.Task[A]
    users: int = 0

    @property
    def loaded(self) -> bool:
        return self.adapter.done() and not self.failed

    @property
    def failed(self) -> bool:
        task = self.adapter
        return task.done() and (task.cancelled() or task.exception() is not None)


class Slots(Generic[A]):
    """Loads a version on first use, and evicts the least recently used one that nobody uses."""

    def __init__(
        self,
        capacity: int,
        load: Callable[[VersionId], Awaitable[A]],
        unload: Callable[[A], Awaitable[None]],
    ) -> None:
        self._capacity = capacity
        self._load = load
        self._unload = unload
        self._slots: dict[VersionId, _Slot[A]] = {}  # least recently used first
        # Callers enter in order. Otherwise busy versions could keep a waiting one out for good.
        self._entrance = asyncio.Lock()
        self._freed = asyncio.Event()

    def loaded(self) -> list[VersionId]:
        return sorted(version for version, slot in self._slots.items() if slot.loaded)

    @asynccontextmanager
    async def use(self, version: VersionId) -> AsyncIterator[A]:
        async with self._entrance:
            while (slot := self._claim(version)) is None:
                self._freed.clear()
                await self._freed.wait()
        slot.users += 1
        try:
            # Cancelling a load half-way can kill an engine, and others may be waiting for it.
            yield await asyncio.shield(slot.adapter)
        finally:
            slot.users -= 1
            self._freed.set()

    def prefetch(self, version: VersionId) -> asyncio.Task[A] | None:
        """Starts loading a version ahead of need, if that keeps nobody waiting."""
        slot = None if self._entrance.locked() else self._claim(version)
        return slot.adapter if slot else None

    def _claim(self, version: VersionId) -> _Slot[A] | None:
        self._slots = {held: slot for held, slot in self._slots.items() if not slot.failed}
        slot = self._slots.pop(version, None)
        if slot is None:
            evicted = None
            if len(self._slots) >= self._capacity:
                idle = (
                    held for held, slot in self._slots.items() if slot.loaded and not slot.users
                )
                if (victim := next(idle, None)) is None:
                    return None
                evicted = self._slots.pop(victim).adapter.result()
            slot = _Slot(spawn(self._replace(evicted, version)))
            slot.adapter.add_done_callback(self._on_load_end)
        self._slots[version] = slot
        return slot

    async def _replace(self, evicted: A | None, version: VersionId) -> A:
        if evicted is not None:
            await self._unload(evicted)
        return await self._load(version)

    def _on_load_end(self, task: asyncio.Task[A]) -> None:
        self._freed.set()
        # A failed prefetch has nobody to tell. The first user tries again and gets the error.
        with suppress(asyncio.CancelledError):
            task.exception()
