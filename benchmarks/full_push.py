"""The time that a push of a whole model takes, beside stock `vllm serve`.

    python -m benchmarks.full_push [SHARE ...]

The peer saves over its checkpoint in tmpfs and reloads it. Without a GPU, a tiny model checks that
the benchmark runs.
"""

import asyncio
import shutil
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import cyclopts
import torch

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
    servers: list[Ours | Stock],
    model: Any,
    checkpoint: Path,
    figures: Figures,
    rounds: int,
    shares: tuple[float, ...],
) -> None:
    for server in servers:
        await server.draw([([100], {})], await push(server, model, checkpoint), max_tokens=1)
    for share in shares:
        for server in alternating(servers, rounds):
            if share < 1 and isinstance(server, Ours):  # The peer's turn has changed the model too.
                await server.draw(
                    [([100], {})], await push(server, model, checkpoint), max_tokens=1
                )
            step(model, share)
            began, name = time.monotonic(), f"{share:.0%} changed"
            policy = await push(server, model, checkpoint)
            figures.note(
                f"{name}, until the push returns, s", server.name, time.monotonic() - began
            )
            await server.draw([([100], {})], policy, max_tokens=1)
            figures.note(f"{name}, to the first token, s", server.name, time.monotonic() - began)
            if isinstance(server, Ours):
                figures.note(f"{name}, % of the bytes sent", OURS, 100 * server.sent_share())


@torch.no_grad()
def step(model: Any, share: float) -> None:
    for parameter in model.parameters():
        changed = torch.rand(parameter.shape, device=parameter.device) < share
        parameter.view(torch.int16).bitwise_xor_(changed.short())
    model.lm_head.weight.sum().item()  # It waits for the GPU.


def main(
    *shares: float,
    rounds: int = 3,
    shape: str = "1.5b",
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
) -> None:
    """`shares` of the values change, by default 1 and 0.02.

    The store is in `logs`, which is in tmpfs by default.
    """
    on_gpu = torch.cuda.is_available()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        shape = shape if on_gpu else "small"
        model = models.save_model(folder / "ours", shape, tokenizer)
        shutil.copytree(folder / "ours", folder / "stock")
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
        asyncio.run(compare(servers, model, folder / "stock", figures, rounds, shares or (1, 0.02)))


if __name__ == "__main__":
    cyclopts.run(main)
