"""What one ingress can carry, in front of an engine that takes no time. It needs no GPU.

python -m benchmarks.front_door
"""

import asyncio
import time
from pathlib import Path
from typing import Any

import aiohttp
import cyclopts
import numpy as np
import psutil

import rollserve
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.scripted import HARDWARE, VOCAB, Instant, find_process, serving

_BATCH = {"n": 8, "max_tokens": 512}
_PROMPTS = 64
_REQUESTS = 600
_CALLERS = 64


def serve_no_op() -> None:
    from ray import serve

    from rollserve.fleet.app import LOGGING

    deployment = serve.deployment(
        max_ongoing_requests=20_000, ray_actor_options={"num_cpus": 0}, logging_config=LOGGING
    )

    class Back:
        async def __call__(self) -> str:
            return "ok"

    class Front:
        def __init__(self, back: Any) -> None:
            self._back = back

        async def __call__(self, _: Any) -> str:
            return await self._back.remote()

    serve.run(deployment(Front).bind(deployment(Back).bind()), name="no-op", route_prefix="/no-op")


async def requests_per_second(url: str) -> float:
    body, left = (
        {"prompts": [{"token_ids": [1, 2]}], "sampling": {"max_tokens": 1}},
        iter(range(_REQUESTS)),
    )

    async def call() -> None:
        for _ in left:
            async with http.post(url, json=body, raise_for_status=True) as reply:
                await reply.read()

    async with aiohttp.ClientSession() as http:
        began = time.monotonic()
        await asyncio.gather(*(call() for _ in range(_CALLERS)))
    return _REQUESTS / (time.monotonic() - began)


def draw_batch(url: str, ingress: psutil.Process, prompts: int) -> tuple[float, float, float]:
    """Tokens per second, the ingress's CPU microseconds per token, and its most MiB."""
    asked = np.random.randint(VOCAB, size=(prompts, 512)).tolist()
    tokens = memory = 0
    with rollserve.Client(url) as client:
        began, busy = time.monotonic(), sum(ingress.cpu_times()[:2])
        for group in client.stream(asked, **_BATCH):
            tokens += sum(len(sample.logprobs) for sample in group.samples)
            memory = max(memory, ingress.memory_info().rss)
        seconds, busy = time.monotonic() - began, sum(ingress.cpu_times()[:2]) - busy
    return tokens / seconds, busy / tokens * 1e6, memory / 2**20


def main(*, rounds: int = 5, output: Path | None = None) -> None:
    figures = Figures(HARDWARE, output)
    with serving(Instant, replicas=1) as (url, _):
        serve_no_op()
        ingress = find_process("rollserve:Ingress")
        doors = [(OURS, f"{url}/v1/rollouts"), ("no-op Serve app", f"{url}/no-op")]
        for _, door in doors:
            asyncio.run(requests_per_second(door))
        for arm, door in alternating(doors, rounds):
            figures.note("requests/s", arm, asyncio.run(requests_per_second(door)))
        draw_batch(url, ingress, _PROMPTS)
        # Python gives little memory back, so the small batch has its rounds first.
        for arm, prompts in [(OURS, _PROMPTS)] * rounds + [
            ("ten times the batch", 10 * _PROMPTS)
        ] * rounds:
            names = ("tokens/s", "ingress CPU per token, µs", "ingress memory, MiB")
            for name, value in zip(names, draw_batch(url, ingress, prompts), strict=True):
                figures.note(name, arm, value)
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
