"""Keeps long work from holding an event loop, on which every other caller depends."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from rollserve.core.sharing import FairThreads

T = TypeVar("T")

_SLICE_SECONDS = 0.01
_WOKEN_AT_ONCE = 32
# Sizes are in bytes, characters or tokens, which all take about a microsecond at worst.
INLINE_SIZE = 8_192
LARGE_SIZE = 65_536

# Small work never waits behind large.
_small_work = FairThreads(1, "small-work")
_large_work = FairThreads(1, "large-work")


class _Slice:
    """The time that all who call `breathe` share in one turn of a loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._ends_at: float | None = None
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._turn_due = False

    def spent(self) -> bool:
        now = time.perf_counter()
        if self._ends_at is None:
            self._ends_at = now + _SLICE_SECONDS
            self._turn_soon()
        return now > self._ends_at

    def wait(self) -> asyncio.Future[None]:
        self._waiting.append(future := self._loop.create_future())
        return future

    def _turn_soon(self) -> None:
        if not self._turn_due:
            self._turn_due = True
            self._loop.call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._ends_at, self._turn_due = None, False
        for _ in range(min(_WOKEN_AT_ONCE, len(self._waiting))):
            if not (future := self._waiting.popleft()).done():
                future.set_result(None)
        if self._waiting:
            self._turn_soon()


_slice_of = lru_cache(8)(_Slice)


async def breathe() -> None:
    """Call before each short step of long work. It waits only if this turn has had its fill."""
    current = _slice_of(asyncio.get_running_loop())
    while current.spent():
        await current.wait()


async def offload(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """For work that takes time in proportion to `size`, and lets other threads run meanwhile."""
    if size <= INLINE_SIZE:
        await breathe()
        return work(*arguments)
    threads = _large_work if size > LARGE_SIZE else _small_work
    return await threads.run(work, *arguments)
