"""Decides which versions a replica holds. vLLM's own eviction ignores running requests.

- A version is evicted only while nobody uses it.
- Versions that have no slot get one by priority, then to the caller with the fewest slots, and
  then in the order that they asked.
- For them, one slot at a time is emptied: the one whose groups have the fewest tokens left. It
  still takes a group that will end no later, and the other slots take any.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rollserve.core.jobs import Flow
from rollserve.core.policies import VersionId
from rollserve.core.tasks import spawn

A = TypeVar("A")

_NO_FLOW = Flow()


@dataclass(eq=False)
class _User(Generic[A]):
    tokens_left: Callable[[], int]
    slot: "asyncio.Future[_Slot[A]]"
    flow: Flow


@dataclass(eq=False)
class _Slot(Generic[A]):
    adapter: asyncio.Task[A]
    users: set[_User[A]] = field(default_factory=set)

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
        self._waiting: dict[VersionId, list[_User[A]]] = {}
        self._emptying: _Slot[A] | None = None
        self._last_users: set[_User[A]] = set()
        """Those that were in that slot when it was chosen."""

    def loaded(self) -> list[VersionId]:
        return sorted(version for version, slot in self._slots.items() if slot.loaded)

    @asynccontextmanager
    async def use(
        self, version: VersionId, tokens_left: Callable[[], int], flow: Flow = _NO_FLOW
    ) -> AsyncIterator[A]:
        """`tokens_left` tells how many more its longest sample may need."""
        user = _User[A](tokens_left, asyncio.get_running_loop().create_future(), flow)
        slot = self._slots.get(version)
        if slot and slot is self._emptying and tokens_left() <= _longest(self._last_users):
            _enter(slot, user)
        else:
            self._waiting.setdefault(version, []).append(user)
            self._assign()
        try:
            # Cancelling a load half-way can kill an engine, and others may be waiting for it.
            yield await asyncio.shield((await asyncio.shield(user.slot)).adapter)
        finally:
            self._leave(version, user)

    def prefetch(self, version: VersionId) -> asyncio.Task[A] | None:
        """Starts loading a version ahead of need, if that keeps nobody waiting."""
        slot = None if self._waiting else self._claim(version)
        return slot.adapter if slot else None

    def _leave(self, version: VersionId, user: _User[A]) -> None:
        if user.slot.done():
            user.slot.result().users.remove(user)
            self._last_users.discard(user)
        else:
            self._waiting[version].remove(user)
            if not self._waiting[version]:
                del self._waiting[version]
        self._assign()

    def _assign(self) -> None:
        self._drop_failed()
        while self._has_room() and (version := self._next()) is not None:
            self._admit(version)
        if self._waiting.keys() <= self._slots.keys():
            self._emptying = None
        elif self._emptying not in self._slots.values():
            self._emptying = min(self._slots.values(), key=lambda slot: _longest(slot.users))
            self._last_users = set(self._emptying.users)
        for version in self._waiting.keys() & self._slots.keys():
            if self._slots[version] is not self._emptying:
                self._admit(version)

    def _has_room(self) -> bool:
        is_idle = any(slot.loaded and not slot.users for slot in self._slots.values())
        return is_idle or len(self._slots) < self._capacity

    def _next(self) -> VersionId | None:
        holders = ({user.flow.caller for user in slot.users} for slot in self._slots.values())
        held = Counter(caller for callers in holders for caller in callers)

        def place(version: VersionId) -> tuple[int, float]:
            flows = (user.flow for user in self._waiting[version])
            return min((flow.priority, held[flow.caller] / flow.share) for flow in flows)

        return min((e for e in self._waiting if e not in self._slots), key=place, default=None)

    def _admit(self, version: VersionId) -> None:
        if (slot := self._claim(version)) is not None:
            for user in self._waiting.pop(version):
                _enter(slot, user)

    def _drop_failed(self) -> None:
        self._slots = {held: slot for held, slot in self._slots.items() if not slot.failed}

    def _claim(self, version: VersionId) -> _Slot[A] | None:
        self._drop_failed()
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
        # A failed prefetch has nobody to tell. The first user tries again and gets the error.
        with suppress(asyncio.CancelledError):
            task.exception()
        self._assign()


def _enter(slot: _Slot[A], user: _User[A]) -> None:
    slot.users.add(user)
    user.slot.set_result(slot)


def _longest(users: set[_User[A]]) -> int:
    return max((user.tokens_left() for user in users), default=0)
