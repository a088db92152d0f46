"""How callers share one pretended GPU that runs 256 samples at once. It needs no GPU.

python -m benchmarks.fairness
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cyclopts

import rollserve
from benchmarks.figures import OURS, Figures
from benchmarks.scripted import HARDWARE, Pretence, chunk, push_policies, serving
from rollserve.core.jobs import Chunk, GroupJob, SampleJob

_SEQUENCES, _STEP_SECONDS, _CHUNK_TOKENS = 256, 0.01, 32
_PROMPTS, _N, _TOKENS = 512, 16, 128


@dataclass
class _Sequence:
    left: int
    unsent: int = 0
    chunks: asyncio.Queue[int] = field(default_factory=asyncio.Queue)


class Stepping(Pretence):
    """As in vLLM, waiting samples start in order of their rank, and none is interrupted."""

    record = Pretence.record.model_copy(
        update={"card": Pretence.record.card.model_copy(update={"max_sequences": _SEQUENCES})}
    )

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, _Sequence]] = []
        self._arrivals = itertools.count()
        self._loop: asyncio.Task[None] | None = None

    async def generate(
        self, _: str, job: GroupJob, sample: SampleJob, loaded: Any, rank: int
    ) -> AsyncGenerator[Chunk]:
        sequence = _Sequence(left := job.max_tokens)
        heapq.heappush(self._waiting, (rank, next(self._arrivals), sequence))
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._step())
        while left:
            left -= (count := await sequence.chunks.get())
            yield chunk(job, sample, count, last=not left)

    async def _step(self) -> None:
        running: list[_Sequence] = []
        due = time.monotonic()
        while running or self._waiting:
            while self._waiting and len(running) < _SEQUENCES:
                running.append(heapq.heappop(self._waiting)[-1])
            await asyncio.sleep((due := due + _STEP_SECONDS) - time.monotonic())
            for each in running:
                each.left, each.unsent = each.left - 1, each.unsent + 1
                if not each.left or each.unsent == _CHUNK_TOKENS:
                    each.chunks.put_nowait(each.unsent)
                    each.unsent = 0
            running = [each for each in running if each.left]


async def timed(
    client: rollserve.AsyncClient, prompts: int, delay: float = 0, **options: Any
) -> float:
    await asyncio.sleep(delay)
    began = time.monotonic()
    await client.rollout([[1, 2, 3]] * prompts, **options)
    return time.monotonic() - began


async def overtake(url: str, figures: Figures) -> None:
    """Small requests come all through the batch, so that one of them meets the worst moment."""
    floor = _PROMPTS * _N * _TOKENS / _SEQUENCES * _STEP_SECONDS
    async with rollserve.AsyncClient(url) as client:
        batch, *small = await asyncio.gather(
            timed(client, _PROMPTS, policy="a", n=_N, max_tokens=_TOKENS),
            *(timed(client, 1, 1 + 3.1 * turn, policy="b", max_tokens=8) for turn in range(10)),
        )
    figures.note("the batch, s", OURS, batch)
    figures.note("the batch, s", "an engine that never idles", floor)
    figures.note("the slowest small request, % of the batch's time", OURS, 100 * max(small) / batch)


async def share(url: str, figures: Figures, row: str, later: dict[str, Any]) -> None:
    """Counts the tokens of both from the later one's start until the first of them ends."""
    arrivals: list[list[tuple[float, int]]] = [[], []]

    async def read(side: int, policy: str, max_tokens: int) -> None:
        await asyncio.sleep(side)
        prompts = [[1, 2, 3]] * (_PROMPTS * _TOKENS // max_tokens // 2)
        async for _ in client.stream(prompts, policy=policy, n=_N, max_tokens=max_tokens):
            arrivals[side].append((time.monotonic(), max_tokens))

    async with rollserve.AsyncClient(url) as client:
        await asyncio.gather(read(0, "a", _TOKENS), read(1, **later))
    begin, end = arrivals[1][0][0], min(each[-1][0] for each in arrivals)
    first, second = (sum(n for at, n in each if begin <= at <= end) for each in arrivals)
    figures.note(f"{row}: the later batch's tokens, % of the other's", OURS, 100 * second / first)


def main(*, rounds: int = 3, output: Path | None = None) -> None:
    figures = Figures(HARDWARE, output)
    with serving(Stepping, replicas=1) as (url, _):
        push_policies(url, "a", "b")
        for _ in range(rounds):
            asyncio.run(overtake(url, figures))
            for row, policy, max_tokens in (
                ("two policies", "b", _TOKENS),
                ("one policy", "a", _TOKENS),
                ("samples half as long", "b", _TOKENS // 2),
            ):
                asyncio.run(share(url, figures, row, {"policy": policy, "max_tokens": max_tokens}))
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
