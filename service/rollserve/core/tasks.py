"""Small tools for long-running processes and their event loops."""

import asyncio
import contextvars
import gc
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from rollserve.core.sharing import working_for

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that belongs to no request, though it works for the same caller.

    When Ray cancels a request, it also cancels the remote calls made in that request's context.
    """
    (context := contextvars.Context()).run(working_for.set, working_for.get())
    task = asyncio.create_task(work, context=context)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Awaits work that runs to its end even if the caller is cancelled."""
    return await asyncio.shield(spawn(work))


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


class Signal:
    """Wakes all who wait for it at that moment."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float | None = None) -> None:
        await wait_at_most(self._event, seconds)


class SharedCalls:
    """Callers with one key share a call, which starts after they have all asked."""

    def __init__(self, work: Callable[[str], Awaitable[None]]) -> None:
        self._work = work
        self._next: dict[str, asyncio.Task[None]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, key: str) -> None:
        if key not in self._next:
            self._next[key] = spawn(self._run(key))
            # All of its callers may have left by the time that it fails.
            self._next[key].add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._next[key])

    async def _run(self, key: str) -> None:
        async with self._locks.setdefault(key, asyncio.Lock()):
            del self._next[key]
            await self._work(key)


def collect_rarely() -> None:
    """Tokens come in many short-lived containers, and by default Python collects after 700.

    A collection holds the loop for as long as its generation is large, which bounds the first two.
    """
    gc.set_threshold(10_000, 2, 200)
