"""What four paths cost in CPU time at one size, and at ten times that.

    python -m benchmarks.scaling

One process has the SDK, an ingress, the registry and an engine that takes no time.
"""

import asyncio
import gc
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import transformers

import rollserve
from benchmarks.figures import alternating
from benchmarks.scripted import Instant
from rollserve.core import limits
from rollserve.core.messages import DesiredState
from rollserve.core.model import Tensor
from rollserve.core.policies import VersionId
from rollserve.replica.group_runner import GroupRunner
from tests.support.in_process import cluster, request, until
from tests.support.scripted import FULL

_PART_BYTES = 8192


async def cpu_seconds(work: Awaitable[Any]) -> float:
    began = time.process_time()
    await work
    return time.process_time() - began


async def take_groups(count: int, _: Path) -> float:
    """They end one at a time."""

    class OneAtATime:
        turn = asyncio.Lock()

        async def rollout(self, *_: Any) -> list[rollserve.Group]:
            async with self.turn:
                await asyncio.sleep(0)
            return [rollserve.Group(index=0)]

    async with rollserve.RolloutPool(OneAtATime(), [[1]] * count, in_flight=count) as pool:
        return await cpu_seconds(pool.take(count, version=0))


async def serve_waiting_requests(count: int, folder: Path) -> float:
    """They come from four keys, and all before the first replica."""
    async with cluster(folder, 0, card={"max_sequences": 8}) as (fleet, door):
        fleet.make_backend = lambda *_, **__: Instant()

        async def serve() -> None:
            opened = [door.open(request(max_tokens=1), f"key-{at % 4}") for at in range(count)]
            running = asyncio.gather(*(each.result() for each in opened))
            await until(lambda: opened[-1].waiting_samples)
            fleet.add_replica()
            await running

        return await cpu_seconds(serve())


async def pull_parts(count: int, folder: Path) -> float:
    shape = (count, _PART_BYTES // 4)
    record = FULL.model_copy(update={"tensors": {"all.weight": Tensor(shape=shape)}})
    with mock.patch.object(limits, "PART_BYTES", _PART_BYTES):
        async with cluster(folder / "store", 0, record=record, full_weights=True) as (_, door):
            await (client := door.client()).push("p", {"all.weight": np.ones(shape, np.float32)})
            return await cpu_seconds(client.pull("p", folder / "pulled"))


async def follow_policies(count: int, _: Path) -> float:
    """A replica hears of a push to one of them, a hundred times."""
    runner, newest = GroupRunner(Instant(), "a"), [VersionId(f"p{at}", 1) for at in range(count)]
    runner.obey(DesiredState(newest=newest))
    await asyncio.sleep(0.1)

    async def pushes() -> None:
        for version in range(2, 102):
            runner.obey(DesiredState(newest=[*newest[1:], VersionId("p0", version)]))
            await asyncio.sleep(0)

    return await cpu_seconds(pushes())


def main() -> None:
    _ = transformers.AutoTokenizer  # Else a thread imports it in a timed part.
    paths: dict[Callable[[int, Path], Any], int] = {
        take_groups: 1_600,
        pull_parts: 200,
        follow_policies: 1_000,
        serve_waiting_requests: 1_600,
    }
    for path, size in paths.items():
        seconds: dict[int, list[float]] = {size: [], 10 * size: []}
        for count in alternating(list(seconds), rounds=3):
            gc.collect()
            gc.freeze()  # As an ingress does after its imports.
            with tempfile.TemporaryDirectory() as folder:
                seconds[count].append(asyncio.run(path(count, Path(folder))))
        few, many = map(median, seconds.values())
        print(f"{path.__name__}: {size} take {few:.3f} s, and ten times as many {many / few:.1f}x")


if __name__ == "__main__":
    main()
