"""Tokens per second, and what a push costs, beside stock `vllm serve`.

    python -m benchmarks.throughput [ROW ...]

Two servers share the first GPU, each taking 36 GB, and take turns. Without a GPU, tiny workloads
check that the benchmark runs.
"""

import asyncio
import itertools
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
import torch

from benchmarks import models
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.servers import Ours, Stock, save_adapter
from benchmarks.workloads import Workload

_BATCH = Workload(32, 512, 8, 512)
_AGENT = Workload(32, 4096, 8, 256)
ROWS = {
    "batch": _BATCH,
    "nucleus": _BATCH.but(new_tokens=256, sampling={"temperature": 0.7, "top_p": 0.95}),
    "agent": _AGENT,
    "shuffled": _AGENT.but(shuffled=True),
    "long": Workload(16, 8192, 16, 512),
    "few": _BATCH.but(prompts=2),
    "trl": _BATCH.but(as_trl=True),
    "tail": _BATCH.but(new_tokens=256, longest=4096),
    "pushes": _BATCH,
}

_PUSH_SECONDS = 3.0
_SETTLE_SECONDS = 0.3
# The peer at its best. It then takes adapters only at its start.
_BEST = {"api_server_count": 4, "stream_interval": 32}
_POLICY = "bench"


class Comparison:
    def __init__(self, adapters: list[Any], figures: Figures, rounds: int) -> None:
        self._adapters = adapters
        self._figures = figures
        self._rounds = rounds
        self._newest: dict[str, str] = {}

    async def rates(self, row: str, workload: Workload, servers: list[Any]) -> None:
        policy = _POLICY if self._adapters else None
        draws = {each: each.complete if workload.as_trl else each.draw for each in servers}
        warm_up = workload.but(
            prompts=min(8, workload.prompts), new_tokens=16, longest=workload.longest and 64
        )
        for draw in draws.values():
            await warm_up.run(draw, policy)
        for server in alternating(servers, self._rounds):
            before = len(server.steps())
            rate = await workload.run(draws[server], policy)
            step = np.median(np.diff(server.steps()[before:]))
            self._figures.note(f"{row}, tokens/s", server.name, rate)
            self._figures.note(f"{row}, median step, ms", server.name, step * 1000)

    async def pushes(self, workload: Workload, servers: list[Any]) -> None:
        for server in servers:
            self._newest[server.name] = await server.push(*self._adapters[0])
            await workload.but(new_tokens=16).run(server.draw, self._newest[server.name])
        for server in alternating(servers, self._rounds):
            await self._with_pushes(server, workload)

    async def _with_pushes(self, server: Ours | Stock, workload: Workload) -> None:
        """Pushes from mid-decode on, and watches the engine until each has given a token."""
        before, windows = len(server.steps()), []
        load = asyncio.create_task(workload.run(server.draw, self._newest[server.name]))
        while len(server.steps()) < before + 32 and not load.done():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        for adapter in itertools.cycle(self._adapters):
            began = time.monotonic()
            self._newest[server.name] = policy = await server.push(*adapter)
            await server.draw([([100, 101], {})], policy, max_tokens=1)
            windows.append((began, time.monotonic()))
            await asyncio.wait([load], timeout=began + _PUSH_SECONDS - time.monotonic())
            if load.done():
                break
        rate, steps, note = await load, server.steps()[before:], self._figures.note
        note("pushes, tokens/s", server.name, rate)
        # Only while the batch is still running do gaps say anything.
        decoding = steps[min(workload.new_tokens, len(steps)) - 1]
        for began, ended in windows:
            if ended < decoding:
                until = min(decoding, ended + _SETTLE_SECONDS)
                gaps = np.diff(steps)[(steps[1:] >= began) & (steps[1:] <= until)]
                note("pushes, longest gap, ms", server.name, gaps.max() * 1000)
                note("pushes, to the first token, s", server.name, ended - began)


def main(
    *rows: str,
    rounds: int = 3,
    shape: str = "7b",
    rank: int = models.RANK,
    quantization: str | None = None,
    kv_cache_gib: float = 16,
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
    output: Path | None = None,
) -> None:
    """Without rows it runs them all. Rank 0 turns LoRA off. `output` gets the figures as JSON."""
    workloads = {row: ROWS[row] for row in rows or ROWS}
    if not (on_gpu := torch.cuda.is_available()):
        tiny = {"prompts": 2, "prompt_tokens": 32, "n": 2, "new_tokens": 40}
        workloads = {
            row: each.but(**tiny, longest=each.longest and 80) for row, each in workloads.items()
        }
        shape, kv_cache_gib = "small", 1
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = models.save_config(folder / "model", shape, tokenizer)
        settings = {
            "model": folder / "model",
            "dtype": "bfloat16" if on_gpu else "float32",
            "max_model_len": 9216 if on_gpu else 256,
        }
        engine = models.shared_engine_arguments(kv_cache_gib) | {
            "load_format": "dummy",
            "worker_cls": "benchmarks.step_clock.ClockedWorker",
        }
        engine |= {"quantization": quantization} if quantization else {}
        adapters = [models.random_adapter(config, seed, rank) for seed in range(2) if rank]
        best = _BEST if on_gpu else {}  # The CPU build of vLLM lacks that command.
        if adapters:
            save_adapter(folder, *adapters[0])
            own = settings = settings | {"max_lora_rank": rank, "max_loras": 8}
            best = best | settings | {"lora_modules": f"{_POLICY}={folder}"}
        else:
            own, best = settings | {"max_loras": 0}, best | settings | {"enable_lora": False}
        figures, logs = Figures(models.device_name(), output), logs or folder
        stack.callback(figures.summarize)
        comparison, pushed = Comparison(adapters, figures, rounds), workloads.pop("pushes", None)
        ours = stack.enter_context(closing(Ours(OURS, logs, own, engine)))
        if workloads:
            with closing(Stock("vllm serve at its best", logs, best, engine)) as stock:
                servers = _ready(ours, stock)
                if adapters:
                    asyncio.run(ours.push(*adapters[0]))
                for row, workload in workloads.items():
                    asyncio.run(comparison.rates(row, workload, servers))
        if pushed and adapters:
            with closing(Stock("vllm serve", logs, settings, engine)) as stock:
                asyncio.run(comparison.pushes(pushed, _ready(ours, stock)))


def _ready(*servers: Ours | Stock) -> list[Ours | Stock]:
    for server in servers:
        server.wait_until_ready()
    return list(servers)


if __name__ == "__main__":
    cyclopts.run(main)
