"""The time that a push of 1.5 billion parameters takes, beside stock `vllm serve`.

    python -m benchmarks.full_push

The peer saves over its checkpoint in tmpfs and reloads it. Without a GPU, a tiny model checks that
the benchmark runs.
"""

import asyncio
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import cyclopts
import torch
from transformers import AutoModelForCausalLM

from benchmarks import models
from benchmarks.figures import OURS, Figures, alternating
from benchmarks.servers import Ours, Stock


async def push(server: Ours | Stock, model: Any, checkpoint: Path) -> str | None:
    if isinstance(server, Ours):
        return await server.push(model, None)
    await asyncio.to_thread(model.save_pretrained, checkpoint)
    await server.post("/collective_rpc", [{"method": "reload_weights"}])
    await server.post("/reset_prefix_cache", [{}])
    return None


async def compare(
    servers: list[Ours | Stock], model: Any, checkpoint: Path, figures: Figures, rounds: int
) -> None:
    for server in servers:
        await server.draw([([100], {})], await push(server, model, checkpoint), max_tokens=1)
    for server in alternating(servers, rounds):
        began = time.monotonic()
        policy = await push(server, model, checkpoint)
        figures.note("until the push returns, s", server.name, time.monotonic() - began)
        await server.draw([([100], {})], policy, max_tokens=1)
        figures.note("to the first token, s", server.name, time.monotonic() - began)


def main(*, rounds: int = 3, tokenizer: str = models.TOKENIZER, logs: Path | None = None) -> None:
    on_gpu = torch.cuda.is_available()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        shape = "1.5b" if on_gpu else "small"
        configs = [
            models.save_config(folder / name, shape, tokenizer) for name in ("ours", "stock")
        ]
        with torch.device("cuda" if on_gpu else "cpu"):
            model = AutoModelForCausalLM.from_config(configs[0])
        for name in ("ours", "stock"):
            model.save_pretrained(folder / name)
        settings = {"dtype": "bfloat16", "max_model_len": 1024}
        engine = models.shared_engine_arguments(1)
        ours = settings | {"model": folder / "ours", "full_weights": True}
        stock = settings | {"model": folder / "stock", "enable_lora": False}
        servers = [
            stack.enter_context(closing(kind(name, logs or folder, own, engine)))
            for kind, name, own in ((Ours, OURS, ours), (Stock, "vllm serve", stock))
        ]
        for server in servers:
            server.wait_until_ready()
        size = sum(each.nbytes for each in model.parameters()) / 2**20
        figures = Figures(f"{models.device_name()}, {size:.0f} MiB", None)
        stack.callback(figures.summarize)
        asyncio.run(compare(servers, model, folder / "stock", figures, rounds))


if __name__ == "__main__":
    cyclopts.run(main)
