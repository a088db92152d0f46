"""A batch of long-tailed groups on eight pretended GPUs, with moves of running groups and without.

    python -m benchmarks.tail

All eight are there from the start, or seven join five seconds later, as after scaling up. One
process has the ingress, the registry and the replicas. Seeded groups are never moved, which gives
the peer. Costs are about a 7B model's on an H200.
"""

import asyncio
import random
import tempfile
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import cyclopts

from benchmarks.figures import OURS, Figures, alternating
from benchmarks.scripted import HARDWARE, Pretence, chunk
from rollserve.core.jobs import Chunk, GroupJob, SampleJob
from tests.support.in_process import cluster, request

_STEP_SECONDS, _SEQUENCE_SECONDS = 4.7e-3, 12e-6
_CONTEXT_SECONDS, _PREFILL_SECONDS = 12e-9, 25e-6
_STEPS_AT_ONCE = 32
_REPLICAS, _JOIN_SECONDS = 8, 5.0
_PROMPTS, _PROMPT_TOKENS, _SAMPLES, _MOST_TOKENS = 128, 512, 16, 8192


@dataclass(eq=False)
class _Sequence:
    prompt: int
    """Its group's, whose tokens a step reads once."""
    generated: int
    left: int
    steps: asyncio.Queue[int] = field(default_factory=asyncio.Queue)


def length(prompt: int, sample: int) -> int:
    """Most of the spread is between prompts, since a hard one makes all of its samples long."""
    shared, own = random.Random(prompt), random.Random(f"{prompt} {sample}")
    tokens = 600 * shared.lognormvariate(0, 0.9) * own.lognormvariate(0, 0.4)
    return min(_MOST_TOKENS, 1 + int(tokens))


class Simulated(Pretence):
    def __init__(self) -> None:
        self._running: set[_Sequence] = set()
        self._owed = 0.0
        self._loop: asyncio.Task[None] | None = None

    async def generate(
        self, _: str, job: GroupJob, sample: SampleJob, loaded: object, rank: int
    ) -> AsyncGenerator[Chunk]:
        prompt, generated = job.prompt.token_ids[0], len(sample.generated)
        own = _Sequence(prompt, generated, length(prompt, sample.index) - generated)
        self._owed += (generated + _PROMPT_TOKENS / len(job.samples)) * _PREFILL_SECONDS
        self._running.add(own)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._step())
        try:
            left = own.left
            while left:
                left -= (count := await own.steps.get())
                yield chunk(job, sample, count, last=not left)
        finally:
            self._running.discard(own)

    async def _step(self) -> None:
        due = time.monotonic()
        while running := [each for each in self._running if each.left]:
            counts = [min(_STEPS_AT_ONCE, each.left) for each in running]
            context = _PROMPT_TOKENS * len({each.prompt for each in running}) * max(counts)
            context += sum(
                each.generated * count for each, count in zip(running, counts, strict=True)
            )
            due += self._owed + max(counts) * _STEP_SECONDS
            due += sum(counts) * _SEQUENCE_SECONDS + context * _CONTEXT_SECONDS
            self._owed = 0
            await asyncio.sleep(due - time.monotonic())
            for each, count in zip(running, counts, strict=True):
                each.generated, each.left = each.generated + count, each.left - count
                each.steps.put_nowait(count)


async def batch_seconds(first_prompt: int, seed: int | None, joining: int) -> float:
    prompts = [[first_prompt + index] * _PROMPT_TOKENS for index in range(_PROMPTS)]
    asked = request(prompts, n=_SAMPLES, max_tokens=_MOST_TOKENS, seed=seed)
    with tempfile.TemporaryDirectory() as store:
        async with cluster(store, 0, record=Pretence.record) as (fleet, door):
            fleet.make_backend = lambda *_, **__: Simulated()
            for delay in [0] * (_REPLICAS - joining) + [_JOIN_SECONDS] * joining:
                asyncio.get_running_loop().call_later(delay, fleet.add_replica)
            began = time.monotonic()
            await door.open(asked).result()
            return time.monotonic() - began


def main(*, rounds: int = 3) -> None:
    figures = Figures(HARDWARE, None)
    for joining in (_REPLICAS - 1, 0):
        for number, (arm, seed) in enumerate(alternating([(OURS, None), ("no moves", 1)], rounds)):
            first = number // 2 * _PROMPTS  # Each round has other lengths.
            seconds = asyncio.run(batch_seconds(first, seed, joining))
            figures.note(f"batch time with {joining} joining, s", arm, seconds)
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
