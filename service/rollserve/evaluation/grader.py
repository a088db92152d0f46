"""The user's function that gives each sample of an evaluation its reward."""

import asyncio
import copy
import math
import pkgutil
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from rollserve.errors import BadRequestError, quote

T = TypeVar("T")
Grades = list[float] | str
"""A reward for each of a row's samples, or why there are none."""


class Grader:
    """Calls it on the main thread, since graders such as math_verify set signal handlers.

    The event loop runs beside that, so that a slow grader stalls no connection.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _import(name)
        self._calls: SimpleQueue[tuple[Future[Grades], Callable[[], Grades]] | None] = SimpleQueue()

    def serve(self, evaluation: Coroutine[Any, Any, T]) -> T:
        """Runs the evaluation on another thread, and its calls of `grade` on this one."""
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        task = (loop := runner.get_loop()).create_task(evaluation)
        task.add_done_callback(lambda _: self._calls.put(None))
        with runner, ThreadPoolExecutor(1) as thread:
            thread.submit(loop.run_until_complete, task)
            try:
                for answer, call in iter(self._calls.get, None):
                    if answer.set_running_or_notify_cancel():
                        answer.set_result(call())
            finally:
                loop.call_soon_threadsafe(task.cancel)
        return task.result()

    async def grade(self, texts: list[str], row: dict[str, Any]) -> Grades:
        answer: Future[Grades] = Future()
        self._calls.put((answer, partial(self._grade, texts, row)))
        return await asyncio.wrap_future(answer)

    def _grade(self, texts: list[str], row: dict[str, Any]) -> Grades:
        try:
            return [_number(self._function(text, copy.deepcopy(row))) for text in texts]
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A grader may run a sample's code, which may call exit().
            return f"the grader failed with {type(error).__name__}: {quote(str(error))}"


def _number(reward: Any) -> float:
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise ValueError(f"it gave {reward!r}, and not a finite number")
    return float(reward)


def _import(name: str) -> Callable[[str, dict[str, Any]], Any]:
    module, colon, function = name.rpartition(":")
    if not (module and colon and function):
        raise BadRequestError(f"--grader takes MODULE:FUNCTION, and not {quote(name)}")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).parent.resolve() if is_file else Path.cwd()))
    try:
        found = pkgutil.resolve_name(f"{Path(module).stem if is_file else module}:{function}")
    except Exception as error:
        raise BadRequestError(f"cannot import {name}: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise BadRequestError(f"{name} is not a function")
    return found  # type: ignore[no-any-return]
