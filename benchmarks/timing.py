"""What each group's `timing` costs in CPU time, from the replica to the SDK.

    python -m benchmarks.timing

One process has the SDK, an ingress, the registry and an engine that takes no time. Without Ray's
and the sockets' costs, timing's share here is larger than at a real front door.
"""

import asyncio
import gc
import pickle
import tempfile
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import transformers

from benchmarks.figures import alternating
from benchmarks.scripted import VOCAB, Instant
from rollserve.ingress.progress import GroupProgress
from rollserve.replica.stopwatch import Stopwatch
from tests.support.in_process import cluster

_TIMING = {
    Stopwatch: ("__init__", "note_loading", "note_loaded", "note_chunk", "read"),
    GroupProgress: ("note_spent", "stop_clock", "timing"),
}
_ROUNDS = 61


def nothing(*_: Any) -> None: ...


async def measure(folder: Path) -> None:
    async with cluster(folder, 0, card={"vocab_size": VOCAB}) as (fleet, door):
        fleet.make_backend, generate = lambda *_, **__: Instant(), fleet.generate

        async def through_a_pipe(*given: Any) -> AsyncGenerator[Any]:
            async with aclosing(generate(*given)) as batches:
                async for batch in batches:
                    yield pickle.loads(pickle.dumps(batch))

        fleet.generate, client = through_a_pipe, door.client()
        fleet.add_replica()
        for row, calls, prompts, options in (
            ("requests of one token", 40, 1, {"max_tokens": 1}),
            ("a batch", 1, 16, {"n": 8, "max_tokens": 512}),
        ):
            seconds: dict[bool, list[float]] = {True: [], False: []}
            for timed in alternating(list(seconds), _ROUNDS):
                fleet.jobs.clear()
                gc.collect()
                gc.freeze()
                with ExitStack() as stack:
                    for owner, names in () if timed else _TIMING.items():
                        for name in names:
                            stack.enter_context(mock.patch.object(owner, name, nothing))
                    began = time.process_time()
                    asked = (client.rollout([[1] * 512] * prompts, **options) for _ in range(calls))
                    done = await asyncio.gather(*asked)
                    seconds[timed].append(time.process_time() - began)
                assert (done[0][0].timing is not None) == timed
            more = median(a - b for a, b in zip(*seconds.values(), strict=True)) / calls
            each = median(seconds[False]) / calls
            print(f"{row}: {1e6 * more:.0f} µs on top of {1e6 * each:.0f}, or {more / each:.1%}")


if __name__ == "__main__":
    _ = transformers.AutoTokenizer  # Else a thread imports it in a timed part.
    with tempfile.TemporaryDirectory() as made:
        asyncio.run(measure(Path(made)))
