"""The longest that anything holds an event loop, in each of the service's processes."""

import asyncio
import time
from typing import Any

_TICK_SECONDS = 0.005
_PARTS = {"Ingress": "ingress", "Replica": "replica", "PROXY": "proxy", "registry": "registry"}


def _watch(actor: Any) -> None:
    """Runs in an actor. Its other threads count too, since they can hold Python's lock."""
    actor.longest_hold = 0.0

    async def tick() -> None:
        while True:
            wall, cpu = time.monotonic(), time.process_time()
            await asyncio.sleep(_TICK_SECONDS)
            held = min(time.monotonic() - wall - _TICK_SECONDS, time.process_time() - cpu)
            actor.longest_hold = max(actor.longest_hold, held)

    from ray._private.worker import global_worker
    from ray._raylet import PythonFunctionDescriptor

    loops = {global_worker.core_worker.get_event_loop(PythonFunctionDescriptor("", "", ""), "")[0]}
    if replica := getattr(actor, "_replica_impl", None):  # Serve gives our code a loop of its own.
        loops.add(replica._user_callable_wrapper.event_loop)
    actor.tickers = [asyncio.run_coroutine_threadsafe(tick(), loop) for loop in loops]


def _take(actor: Any) -> float:
    longest, actor.longest_hold = actor.longest_hold, 0.0
    return longest


class Loops:
    def __init__(self) -> None:
        import ray

        self._actors = {
            part: ray.get_actor(**named)
            for named in ray.util.list_named_actors(all_namespaces=True)
            for mark, part in _PARTS.items()
            if mark in named["name"]
        }
        self._call(_watch)

    def longest_holds(self) -> dict[str, float]:
        """By part, in seconds of CPU time, since the last call."""
        return self._call(_take)

    def _call(self, function: Any) -> dict[str, Any]:
        import ray

        calls = [actor.__ray_call__.remote(function) for actor in self._actors.values()]
        return dict(zip(self._actors, ray.get(calls), strict=True))
