"""Cache hits and batch time of multi-turn episodes on eight pretended GPUs, by router.

    python -m benchmarks.routing

Each turn is a request of its own, with no session. An engine's costs are about those of a 7B model.
"""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import cyclopts

from benchmarks.figures import OURS, Figures, alternating
from benchmarks.scripted import HARDWARE, Pretence, serving
from rollserve.core.columns import Columns
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob

_STEP_SECONDS, _SEQUENCE_SECONDS, _PREFILL_SECONDS = 6e-3, 25e-6, 30e-6
_BLOCK, _STEPS_AT_ONCE = 16, 16
_TASKS, _GROUP, _TURNS = 24, 4, 5
_SYSTEM_TOKENS, _TASK_TOKENS, _RESULT_TOKENS = 512, 3000, 1000


@dataclass
class _Sequence:
    left: int
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Simulated(Pretence):
    """A prefill holds up every sequence. The first logprob tells how many tokens were cached."""

    def __init__(self) -> None:
        self._cache: set[int] = set()
        self._running: list[_Sequence] = []
        self._owed = 0.0
        self._loop: asyncio.Task[None] | None = None

    async def generate(
        self, _: str, job: GroupJob, sample: SampleJob, loaded: Any, rank: int
    ) -> AsyncGenerator[Chunk]:
        prompt = job.prompt.token_ids.tolist()
        cached = self.enter(job.terms.cache_salt, prompt)
        self._owed += (len(job.prompt) - cached) * _PREFILL_SECONDS
        self._running.append(sequence := _Sequence(job.max_tokens))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._step())
        await sequence.ended.wait()
        tokens = random.choices(range(1000), k=job.max_tokens)
        self.enter(job.terms.cache_salt, prompt + tokens)
        columns = Columns.of(token_ids=tokens, logprobs=[cached] * len(tokens))
        yield Chunk(sample.index, columns, Finish("length"))

    def enter(self, salt: str | None, tokens: list[int]) -> int:
        key, cached = hash(salt), 0
        for end in range(_BLOCK, len(tokens) + 1, _BLOCK):
            key = hash((key, *tokens[end - _BLOCK : end]))
            cached = end if key in self._cache else cached
            self._cache.add(key)
        return cached

    async def _step(self) -> None:
        while running := list(self._running):
            steps = min(_STEPS_AT_ONCE, *(each.left for each in running))
            seconds, self._owed = (
                self._owed + steps * (_STEP_SECONDS + len(running) * _SEQUENCE_SECONDS),
                0.0,
            )
            await asyncio.sleep(seconds)
            for each in running:
                each.left -= steps
                if not each.left:
                    self._running.remove(each)
                    each.ended.set()


async def run_batch(url: str, arm: str) -> tuple[float, float]:
    """Its seconds, and its cache hits as a percentage of those of a single shared cache."""
    chance, salt = random.Random(0), f"{arm} {uuid.uuid4()}"
    system, shared, hits = chance.choices(range(1000), k=_SYSTEM_TOKENS), Simulated(), [0.0, 0.0]

    async def episode(prompt: list[int], lengths: list[int]) -> None:
        for length in lengths:
            hits[1] += shared.enter(salt, prompt)
            body = {
                "prompts": [{"token_ids": prompt}],
                "sampling": {"max_tokens": length},
                "cache_salt": salt,
            }
            async with http.post(f"{url}/v1/rollouts", json=body, raise_for_status=True) as reply:
                (sample,) = (await reply.json())["groups"][0]["samples"]
            hits[0] += sample["logprobs"][0]
            shared.enter(salt, prompt := prompt + sample["token_ids"])
            prompt = prompt + random.choices(range(1000), k=_RESULT_TOKENS)

    tasks = [system + chance.choices(range(1000), k=_TASK_TOKENS) for _ in range(_TASKS)]
    plans = [
        (task, [min(1024, 1 + int(128 * chance.lognormvariate(0, 0.9))) for _ in range(_TURNS)])
        for task in tasks
        for _ in range(_GROUP)
    ]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        began = time.monotonic()
        await asyncio.gather(*(episode(*plan) for plan in plans))
    return time.monotonic() - began, 100 * hits[0] / hits[1]


def main(*, rounds: int = 3, output: Path | None = None) -> None:
    figures = Figures(HARDWARE, output)
    with serving(Simulated, replicas=8, router="benchmarks.peer_routers:Routers") as (url, _):
        asyncio.run(run_batch(url, OURS))
        for arm in alternating([OURS, "round robin", "Serve's default"], rounds):
            seconds, hits = asyncio.run(run_batch(url, arm))
            figures.note("batch time, s", arm, seconds)
            figures.note("cache hits, % of the possible", arm, hits)
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
