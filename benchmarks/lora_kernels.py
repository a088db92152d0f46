"""What an adapter adds to a step of a 7B model, with vLLM's LoRA kernels as they come and as tuned.

    python -m benchmarks.lora_kernels

It needs a GPU, and fails if either strays from a product of the same matrices in float32.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import cyclopts
import torch
from vllm.lora.ops import triton_ops
from vllm.lora.ops.triton_ops import utils

from benchmarks import models
from benchmarks.figures import OURS, Figures, alternating
from rollserve.engine.kernels import lora_expand, lora_tiles

_TOKENS = (1, 16, 64, 128, 256, 512, 1024, 8192)
_SLOTS = 8
_REPLAYS = 20
# Of the largest output. Both kernels round to bfloat16.
_TOLERANCE = 0.02

Matrices = list[torch.Tensor]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def adapter(rank: int) -> list[tuple[Matrices, Matrices]]:
    """The A and B matrices of each linear layer, fused as vLLM fuses them."""
    hidden, mlp, layers, heads, kv_heads = models.QWEN_7B
    kv = hidden // heads * kv_heads
    shapes = [(hidden, [hidden, kv, kv]), (hidden, [hidden]), (hidden, [mlp, mlp]), (mlp, [hidden])]
    return [
        ([random(1, 1, rank, inputs) for _ in sizes], [random(1, 1, n, rank) for n in sizes])
        for inputs, sizes in shapes * layers
    ]


def choose_tiles(folder: str | None) -> None:
    os.environ.pop(lora_tiles.FOLDER_VARIABLE, None)
    if folder is not None:
        os.environ[lora_tiles.FOLDER_VARIABLE] = folder
    utils.load_lora_op_config.cache_clear()
    utils.get_lora_op_configs.cache_clear()


def milliseconds(
    layers: list[tuple[Matrices, Matrices]], tokens: int, expand: Callable[..., None]
) -> float:
    meta = triton_ops.LoRAKernelMeta.make(_SLOTS, tokens, "cuda")
    meta.prepare_tensors(torch.zeros(tokens, dtype=torch.int32, device="cuda"))
    routing = meta.meta_args(tokens, False)

    def apply(a: Matrices, b: Matrices, x: torch.Tensor, y: torch.Tensor) -> None:
        between = torch.empty(len(a), tokens, a[0].shape[2], device="cuda")
        triton_ops.lora_shrink(x, a, between, *routing, 1.0)
        expand(between, b, y, *routing, 0, True)

    ends = []
    for a, b in layers[:4]:
        x = random(tokens, a[0].shape[3])
        pairs = zip(a, b, strict=True)
        wanted = torch.cat([x.float() @ p[0, 0].float().T @ q[0, 0].float().T for p, q in pairs], 1)
        apply(a, b, x, y := torch.zeros_like(wanted, dtype=torch.bfloat16))
        torch.testing.assert_close(
            y.float(), wanted, rtol=0, atol=_TOLERANCE * wanted.abs().max().item()
        )
        ends.append((x, y))

    def step() -> None:
        for place, layer in enumerate(layers):
            apply(*layer, *ends[place % len(ends)])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    for _ in range(_REPLAYS):
        graph.replay()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / _REPLAYS


def main(*, rounds: int = 3, rank: int = models.RANK) -> None:
    figures, layers = Figures(models.device_name(), None), adapter(rank)
    with tempfile.TemporaryDirectory() as folder:
        lora_tiles.write_tables(Path(folder), models.device_name())
        arms = [(OURS, folder, lora_expand.expand), ("vLLM", None, triton_ops.lora_expand)]
        for tokens in _TOKENS:
            for arm, tables, expand in alternating(arms, rounds):
                choose_tiles(tables)
                figures.note(f"{tokens} tokens, ms", arm, milliseconds(layers, tokens, expand))
    figures.summarize()


if __name__ == "__main__":
    cyclopts.run(main)
