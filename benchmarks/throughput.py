"""Tokens per second, and what a push costs, beside stock `vllm serve`.

    python -m benchmarks.throughput [ROW ...]

Two servers share the first GPU, each taking 28 GB, and take turns. Without a GPU, a tiny workload
checks that the benchmark runs.
"""

import asyncio
import itertools
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, get_args

import cyclopts
import numpy as np
import torch

from benchmarks import models
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.servers import Ours, Stock, save_adapter
from benchmarks.workloads import Workload

Row = Literal["batch", "best", "pushes", "few", "trl", "tail"]

_PUSH_SECONDS = 3.0
_SETTLE_SECONDS = 0.3
_BEST = {"api_server_count": 4, "stream_interval": 32}


class Comparison:
    def __init__(
        self, ours: Ours, stock: Stock, config: Any, figures: Figures, rounds: int
    ) -> None:
        self._servers = ours, stock
        self._figures = figures
        self._rounds = rounds
        self._adapters = [models.random_adapter(config, seed) for seed in range(2)]
        self._policies: dict[str, str | None] = {ours.name: None, stock.name: None}

    async def run(self, rows: tuple[Row, ...], batch: Workload) -> None:
        ours, stock = self._servers
        for server in self._servers:
            # Each engine's very first adapter comes in mid-decode, on a warm engine.
            await batch.but(new_tokens=8).run(server.draw, None)
            if "pushes" in rows:
                await self._with_pushes(
                    server, batch.but(new_tokens=batch.new_tokens // 2), first=True
                )
            else:
                self._policies[server.name] = await server.push(*self._adapters[0])
        arms = [(OURS, ours, ours.draw), (stock.name, stock, stock.draw)]
        if "batch" in rows:
            by_tokens = f"{stock.name}, token route", stock, stock.draw_tokens
            await self._rates("batch", batch, [*arms, by_tokens])
        if "pushes" in rows:
            for server in alternating(self._servers, self._rounds):
                await self._with_pushes(server, batch, first=False)
        if "few" in rows:
            await self._rates("16 sequences", batch.but(prompts=2), arms)
        if "trl" in rows:
            await self._rates(
                "as TRL", batch.but(as_trl=True), [(OURS, ours, ours.complete), arms[1]]
            )
        if "tail" in rows:
            tail = batch.but(new_tokens=batch.new_tokens // 2, longest=batch.new_tokens * 8)
            await self._rates("long tail", tail, arms)

    async def against_best(self, best: Stock, batch: Workload) -> None:
        ours = self._servers[0]
        self._policies[best.name] = "bench"
        arms = [(server.name, server, server.draw) for server in (ours, best)]
        await self._rates("peer at its best", batch, arms)

    async def _rates(self, row: str, workload: Workload, arms: list[Any]) -> None:
        warm_up = workload.but(new_tokens=32, longest=workload.longest and 128)
        for _, server, draw in arms:
            await warm_up.run(draw, self._policies[server.name])
        for arm, server, draw in alternating(arms, self._rounds):
            before = len(server.steps())
            self._figures.note(
                f"{row}, tokens/s", arm, await workload.run(draw, self._policies[server.name])
            )
            self._figures.note(
                f"{row}, median step, ms", arm, np.median(np.diff(server.steps()[before:])) * 1000
            )

    async def _with_pushes(self, server: Ours | Stock, workload: Workload, first: bool) -> None:
        """Pushes from mid-decode on, and watches the engine until each has drawn a token."""
        before, windows = len(server.steps()), []
        load = asyncio.create_task(workload.run(server.draw, self._policies[server.name]))
        while len(server.steps()) < before + 32 and not load.done():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        for adapter in itertools.cycle(self._adapters):
            began = time.monotonic()
            self._policies[server.name] = policy = await server.push(*adapter)
            await server.draw([([100, 101], {})], policy, max_tokens=1)
            windows.append((began, time.monotonic()))
            await asyncio.wait(
                [load], timeout=None if first else began + _PUSH_SECONDS - time.monotonic()
            )
            if load.done():
                break
        rate, steps, note = await load, server.steps()[before:], self._figures.note
        if not first:
            note("with pushes, tokens/s", server.name, rate)
        # Only while the batch is still running do gaps say anything.
        decoding = steps[min(workload.new_tokens, len(steps)) - 1]
        for began, ended in windows:
            if ended < decoding:
                during = (steps[1:] >= began) & (
                    steps[1:] <= min(decoding, ended + _SETTLE_SECONDS)
                )
                which = "first push" if first else "later pushes"
                note(f"{which}, longest gap, ms", server.name, np.diff(steps)[during].max() * 1000)
                note(f"{which}, to the first token, s", server.name, ended - began)


def main(
    *rows: Row,
    rounds: int = 5,
    vocab: int = models.VOCAB,
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
    output: Path | None = None,
) -> None:
    """Without rows it runs them all. `output` gets the figures as JSON."""
    rows, on_gpu = rows or get_args(Row), torch.cuda.is_available()
    batch = Workload(32, 512, 8, 512) if on_gpu else Workload(2, 32, 2, 40)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shape = models.QWEN_7B if on_gpu else models.SMALL
        config = models.save_config(folder / "model", shape, tokenizer, vocab)
        settings = {
            "model": folder / "model",
            "dtype": "bfloat16" if on_gpu else "float32",
            "max_model_len": batch.prompt_tokens + 8 * batch.new_tokens,
            "max_lora_rank": models.RANK,
            "max_loras": 8,
        }
        engine = models.shared_engine_arguments(10 if on_gpu else 1) | {
            "load_format": "dummy",
            "worker_cls": "benchmarks.step_clock.ClockedWorker",
        }
        figures, logs = Figures(models.device_name(), output), logs or folder
        stack.callback(figures.summarize)
        ours = stack.enter_context(closing(Ours(OURS, logs, settings, engine)))
        with closing(Stock("vllm serve", logs, settings, engine)) as stock:
            comparison = Comparison(ours, stock, config, figures, rounds)
            for server in (ours, stock):
                server.wait_until_ready()
            asyncio.run(comparison.run(rows, batch))
        if "best" in rows and on_gpu:  # It takes the first peer's place in the GPU's memory.
            save_adapter(folder, *models.random_adapter(config, 0))
            settings |= _BEST | {"lora_modules": f"bench={folder}"}
            with closing(Stock("vllm serve at its best", logs, settings, engine)) as best:
                best.wait_until_ready()
                asyncio.run(comparison.against_best(best, batch))


if __name__ == "__main__":
    cyclopts.run(main)
