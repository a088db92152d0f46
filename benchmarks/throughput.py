"""Tokens per second, and the stall that a push causes, beside stock `vllm serve`.

    python -m benchmarks.throughput

Both servers share the first GPU (80 GB), and take turns. Without one, a tiny workload checks that
the benchmark runs.
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import torch

from benchmarks import models
from benchmarks.servers import Ours, Stock

_SETTLE_SECONDS = 0.3


@dataclass(frozen=True)
class Workload:
    shape: tuple[int, ...]
    dtype: str
    kv_cache_gib: float
    prompts: int
    prompt_tokens: int
    n: int
    new_tokens: int

    async def run(self, draw: Any, policy: str, seed: int) -> float:
        """Tokens per second, from the first byte sent to the last reply parsed."""
        prompts = models.random_prompts(self.prompts, self.prompt_tokens, seed)
        began = time.monotonic()
        samples = await draw(prompts, policy, n=self.n, max_tokens=self.new_tokens, ignore_eos=True)
        seconds = time.monotonic() - began
        lengths = [(len(tokens), len(logprobs)) for _, tokens, logprobs in samples]
        if lengths != [(self.new_tokens, self.new_tokens)] * self.prompts * self.n:
            raise RuntimeError("a server did not do the whole workload")
        return self.prompts * self.n * self.new_tokens / seconds


ON_GPU = Workload(models.QWEN_7B, "bfloat16", 14, 32, 512, 8, 512)
ON_CPU = Workload(models.SMALL, "float32", 1, 2, 32, 2, 128)


async def measure_push(
    server: Ours | Stock, workload: Workload, policy: str, adapter: Any, seed: int
) -> dict[str, float]:
    """Pushes in mid-decode, and watches the engine until the new version has drawn a token."""
    steps_before = len(server.steps())
    load = asyncio.create_task(workload.run(server.draw, policy, seed))
    while len(server.steps()) < steps_before + workload.new_tokens // 5:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    began = time.monotonic()
    await server.draw([[100, 101]], await server.push(*adapter), max_tokens=1)
    ended = time.monotonic()
    await load
    steps = server.steps()
    if steps[-1] < ended + _SETTLE_SECONDS:
        raise RuntimeError("the workload ended before the push did")
    during = (steps[1:] >= began) & (steps[:-1] <= ended + _SETTLE_SECONDS)
    return {
        "longest gap between steps during a push, ms": np.diff(steps)[during].max() * 1000,
        "median gap between steps, ms": np.median(np.diff(steps[steps_before:])) * 1000,
        "push to first token, s": ended - began,
    }


async def compare(ours: Ours, stock: Stock, workload: Workload, config: Any, rounds: int) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(figure: str, arm: str, value: float) -> None:
        figures[figure][arm].append(value)
        print(f"  {arm}: {figure}: {value:.2f}", flush=True)

    policies = {}
    for server in (ours, stock):
        policies[server] = await server.push(*models.random_adapter(config, 0))
    arms = [
        ("rollserve", ours, ours.draw),
        ("vllm serve, /v1/completions", stock, stock.draw),
        ("vllm serve, /inference/v1/generate", stock, stock.draw_tokens),
    ]
    seeds = iter(range(10**6))  # No prompt comes twice, so no round gains from another's cache.
    for turn in range(rounds + 1):
        print(f"round {turn}" if turn else "warm-up", flush=True)
        for arm, server, draw in arms[:: -1 if turn % 2 else 1]:
            rate = await workload.run(draw, policies[server], next(seeds))
            if turn:
                note("tokens/s", arm, rate)
    for turn in range(1, rounds + 1):
        adapter = models.random_adapter(config, turn)
        size = sum(tensor.nbytes for tensor in adapter[0].values())
        print(f"push {turn}, {size / 2**20:.0f} MiB", flush=True)
        for server in (ours, stock)[:: -1 if turn % 2 else 1]:
            measured = await measure_push(server, workload, policies[server], adapter, next(seeds))
            for figure, value in measured.items():
                note(figure, server.name, value)

    print(f"\n{models.device_name()}, {rounds} rounds: median (lowest to highest), ours / theirs")
    for figure, by_arm in figures.items():
        print(figure)
        for arm, values in by_arm.items():
            median = statistics.median(values)
            ratio = statistics.median(by_arm["rollserve"]) / median
            print(f"  {arm:36} {median:9.2f} ({min(values):.2f} to {max(values):.2f})  {ratio:.2f}")


def main(*, rounds: int = 5, tokenizer: str = models.TOKENIZER, logs: Path | None = None) -> None:
    workload = ON_GPU if torch.cuda.is_available() else ON_CPU
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = models.save_config(folder / "model", workload.shape, tokenizer)
        settings = {
            "model": folder / "model",
            "dtype": workload.dtype,
            "max_model_len": 2048,
            "max_lora_rank": models.RANK,
            "max_loras": 8,
        }
        engine = models.shared_engine_arguments(workload.kv_cache_gib) | {
            "load_format": "dummy",
            "worker_cls": "benchmarks.step_clock.ClockedWorker",
        }
        ours = stack.enter_context(closing(Ours("rollserve", logs or folder, settings, engine)))
        stock = stack.enter_context(closing(Stock("vllm serve", logs or folder, settings, engine)))
        for server in (ours, stock):
            server.wait_until_ready()
        asyncio.run(compare(ours, stock, workload, config, rounds))


if __name__ == "__main__":
    cyclopts.run(main)
