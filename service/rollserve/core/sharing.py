"""The two ways in which callers share what is not the fleet: a limit, and turns on threads."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

working_for: ContextVar[str] = ContextVar("working_for", default="")
"""The name of the caller whose request this task serves."""

_RESERVE = 4


def has_room(used: Counter[str], caller: str, wanted: int, limit: int) -> bool:
    """One caller alone may fill a limit. Beyond it, each may still have its part of a quarter."""
    callers = len(used) + (caller not in used)
    return used.total() + wanted <= limit or used[caller] + wanted <= max(
        1, limit // _RESERVE // callers
    )


def count(used: Counter[Any], key: Any, change: int) -> None:
    """It keeps no key whose count is zero."""
    used[key] += change
    if not used[key]:
        del used[key]


class FairThreads:
    """Callers take turns, so one's work waits for at most one job of each other caller."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    async def run(self, work: Callable[..., T], *given: Any) -> T:
        with self._lock:
            job: tuple[Future[T], Callable[[], T]] = Future(), lambda: work(*given)
            self._waiting.setdefault(working_for.get(), deque()).append(job)
        self._threads.submit(self._run_next)
        return await asyncio.wrap_future(job[0])

    def _run_next(self) -> None:
        with self._lock:
            jobs = self._waiting.pop(caller := next(iter(self._waiting)))
            result, work = jobs.popleft()
            if jobs:
                self._waiting[caller] = jobs
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)
