"""A batch of long-tailed groups on eight pretended GPUs, with moves of running groups and without.

    python -m benchmarks.tail

Seeded groups are never moved, which gives the peer. Costs are about a 7B model's on an H200.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import cyclopts

import rollserve
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.scripted import HARDWARE, Pretence, chunk, serving
from rollserve.core.jobs import Chunk, GroupJob, SampleJob

_STEP_SECONDS, _SEQUENCE_SECONDS = 4.7e-3, 12e-6
_CONTEXT_SECONDS, _PREFILL_SECONDS = 12e-9, 25e-6
_STEPS_AT_ONCE = 32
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


def main(*, rounds: int = 3) -> None:
    figures = Figures(HARDWARE, None)
    with serving(Simulated, replicas=8) as (url, _), rollserve.Client(url) as client:
        for number, (arm, seed) in enumerate(alternating([(OURS, None), ("no moves", 1)], rounds)):
            first = number // 2 * _PROMPTS  # Each round has other lengths.
            prompts = [[first + index] * _PROMPT_TOKENS for index in range(_PROMPTS)]
            began = time.monotonic()
            client.rollout(prompts, n=_SAMPLES, max_tokens=_MOST_TOKENS, seed=seed)
            figures.note("batch time, s", arm, time.monotonic() - began)
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
