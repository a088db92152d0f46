"""Tokens per second, and what a push costs, beside stock `vllm serve`.

    python -m benchmarks.throughput [ROW[+ARM ...] ...]

A row without arms has `python`, which is `vllm serve` at its best for large batches. For small ones
`dual` is faster. The servers share the first GPU, each taking 36 GB, and take turns. The rows that
run by default need three.
Without a GPU, tiny workloads check that the benchmark runs.
"""

import asyncio
import gc
import itertools
import tempfile
import time
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
import numpy as np
import torch

from benchmarks import chat, models
from benchmarks.figures import OURS, PEER, Figures, alternating
from benchmarks.servers import Ours, Stock, save_adapter
from benchmarks.workloads import Episodes, Workload

_BATCH = Workload(32, 512, 8, 512)
_AGENT = Workload(32, 4096, 8, 256)
ROWS: dict[str, Any] = {
    "episodes": Episodes(),
    "episodes-32": Episodes(at_once=32),
    "long-episodes": Episodes(8, 4, 8192, 7, tool_seconds=5, tool_tokens=4096),
    "steady": Workload(96, 512, 8, 190, longest=768, in_flight=256),
    "reason": Workload(8, 256, 8, 3400),
    "batch": _BATCH,
    "nucleus": _BATCH.but(new_tokens=256, sampling={"temperature": 0.7, "top_p": 0.95}),
    "agent": _AGENT,
    "shuffled": _AGENT.but(shuffled=True),
    "long": Workload(16, 8192, 16, 512),
    "few": _BATCH.but(prompts=2, new_tokens=384),
    "half-batch": _BATCH.but(prompts=16, new_tokens=384),
    "few-agents": _AGENT.but(prompts=8),
    "trl": _BATCH.but(as_trl=True),
    "tail": _BATCH.but(new_tokens=256, longest=4096),
    "truncated": _BATCH.but(new_tokens=256, sampling={"top_k": 20, "top_p": 0.95}),
    "few-predictable": _BATCH.but(prompts=2, predictable=True),
    "tail-predictable": _BATCH.but(new_tokens=256, longest=4096, predictable=True),
    "pushes": _BATCH,
    "chat": _BATCH,
    "load": _BATCH,
}
# For these the peer has its defaults, since at its best it takes no push and streams coarsely.
_WITH_PLAIN_PEER = ("pushes", "chat", "load")

_PUSH_SECONDS = 3.0
_SETTLE_SECONDS = 0.3
_BEST = {"api_server_count": 4, "stream_interval": 32}
_RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
_PEER_VARIABLES = {"rust": _RUST, "dual": _RUST | {"VLLM_LORA_ENABLE_DUAL_STREAM": "1"}}
_HOST_TIER = {"kv_offloading_size": 28}  # GiB, in /dev/shm.
_LARGE_GRAPHS = {
    "cudagraph_capture_sizes": [*map(str, [1, 2, 4, *range(8, 256, 8), *range(256, 2049, 64)])]
}
_POLICY = "bench"


class Arm(NamedTuple):
    server: str
    sampling: dict[str, Any] = {}
    busy: bool = False


ARMS = {
    OURS: Arm(OURS),
    "python": Arm("vllm serve with four API servers"),
    "dual": Arm("vllm serve with its Rust front end and two LoRA streams"),
    "rust": Arm("vllm serve with its Rust front end"),
    "tier": Arm("vllm serve with KV in host memory"),
    "graphs": Arm("vllm serve with CUDA graphs up to 2,048 tokens"),
    "tier-graphs": Arm("vllm serve with KV in host memory and CUDA graphs up to 2,048 tokens"),
    "ngram": Arm("vllm serve with ngram"),
    "ngram_gpu": Arm("vllm serve with ngram_gpu"),
    "undrafted": Arm("rollserve without drafts"),
    "own-tier": Arm("rollserve with KV in host memory"),
    "busy": Arm(OURS, busy=True),
    "masks": Arm(OURS, {"return_sampling_mask": True}),
    "routes": Arm("rollserve with routing replay", {"return_routed_experts": True}),
}


class Comparison:
    def __init__(self, model: Path, adapters: list[Any], figures: Figures, rounds: int) -> None:
        self._model = model
        self._adapters = adapters
        self._figures = figures
        self._rounds = rounds
        self._newest: dict[str, str] = {}

    async def rates(self, row: str, workload: Any, arms: list[str], servers: Any) -> None:
        async def run(name: str, workload: Any) -> float:
            server, arm = servers[ARMS[name].server], ARMS[name]
            workload = workload.but(sampling=workload.sampling | arm.sampling)
            with server.beside_a_busy_loop() if arm.busy else nullcontext():
                return await workload.run(server, _POLICY if self._adapters else None)

        for name in arms:
            await run(name, workload.warm_up())
        for name in alternating(arms, self._rounds):
            before = len((server := servers[ARMS[name].server]).steps())
            label = f"{OURS}, {name}" if server.name == OURS != name else server.name
            self._figures.note(f"{row}, tokens/s", label, await run(name, workload))
            self._figures.note(f"{row}, median step, ms", label, server.median_step(before) * 1000)

    async def with_plain_peer(self, row: str, workload: Workload, servers: list[Any]) -> None:
        for server in servers:
            self._newest[server.name] = await server.push(*self._adapters[0])
            await workload.but(new_tokens=16).run(server, self._newest[server.name])
        for server in alternating(servers, self._rounds):
            if row == "pushes":
                await self._with_pushes(server, workload)
            elif row == "chat":
                await chat.beside_batch(server, workload, self._newest[server.name], self._figures)
            else:
                chat.load_test(server, self._model, self._newest[server.name], self._figures)

    async def _with_pushes(self, server: Ours | Stock, workload: Workload) -> None:
        """Pushes from mid-decode on, and watches the engine until each has given a token."""
        before, windows = len(server.steps()), []
        load = asyncio.create_task(workload.run(server, self._newest[server.name]))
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
    max_loras: int = 8,
    expert_adapters: bool = False,
    quantization: str | None = None,
    kv_cache_gib: float = 16,
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
    output: Path | None = None,
) -> None:
    """The arm `routes` needs a shape with experts, and predictable rows one with its own head.

    Rank 0 turns LoRA off. The figures are added to `output`. The store is in `logs`, which is in
    tmpfs by default.
    """
    arms = {row: own or ["python"] for row, *own in (each.split("+") for each in rows or ROWS)}
    workloads = {row: ROWS[row] for row in arms}
    wanted = {OURS} | {
        PEER if row in _WITH_PLAIN_PEER else ARMS[each].server
        for row, own in arms.items()
        for each in own
    }
    if not (on_gpu := torch.cuda.is_available()):
        workloads = {row: each.tiny() for row, each in workloads.items() if row != "load"}
        small = "small-moe" if ARMS["routes"].server in wanted else "small"
        shape, kv_cache_gib = shape if shape.startswith("small") else small, 1
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        config = models.save_config(model := (logs := logs or folder) / "model", shape, tokenizer)
        settings = {"model": model, "dtype": "bfloat16"}
        settings["max_model_len"] = (36_864 if "long-episodes" in arms else 9216) if on_gpu else 512
        engine = models.shared_engine_arguments(kv_cache_gib, quantization) | {
            "load_format": "dummy",
            "worker_cls": "benchmarks.step_clock.ClockedWorker",
        }
        if hasattr(config, "linear_num_key_heads"):  # The peer needs a KV block for each.
            engine["max_num_seqs"] = 512
        seeds = range(rank and 1 + ("pushes" in workloads))
        adapters = [models.random_adapter(config, seed, rank, expert_adapters) for seed in seeds]
        for tensors, _ in adapters * on_gpu:
            tensors |= {name: each.cuda() for name, each in tensors.items()}
        best = _BEST if on_gpu else {}
        if rank:
            save_adapter(folder, *adapters[0])
            settings |= {"max_lora_rank": rank, "max_loras": max_loras}
            own = settings | {"expert_adapters": expert_adapters}
            if hasattr(config, "num_experts") and not expert_adapters:
                settings["lora_target_modules"] = ["qkv_proj", "o_proj"]
            best = best | settings | {"lora_modules": f"{_POLICY}={folder}"}
        else:
            own, best = settings | {"max_loras": 0}, best | settings | {"enable_lora": False}
        figures = Figures(models.device_name(), output)
        stack.callback(figures.summarize)
        comparison = Comparison(model, adapters, figures, rounds)

        kinds: dict[str, tuple[Any, dict[str, Any], dict[str, Any]]] = {
            OURS: (Ours, own, {}),
            ARMS["undrafted"].server: (Ours, own | {"drafts": False}, {}),
            ARMS["routes"].server: (Ours, own, {"enable_return_routed_experts": True}),
            ARMS["own-tier"].server: (Ours, own, _HOST_TIER),
            ARMS["python"].server: (Stock, best, {}),
            ARMS["tier"].server: (Stock, best, _HOST_TIER),
            ARMS["graphs"].server: (Stock, best, _LARGE_GRAPHS),
            ARMS["tier-graphs"].server: (Stock, best, _HOST_TIER | _LARGE_GRAPHS),
            PEER: (Stock, settings, {}),
        }
        for arm, variables in _PEER_VARIABLES.items():
            kinds[ARMS[arm].server] = partial(Stock, **variables), best, {}
        for method in ("ngram", "ngram_gpu"):
            drafting = {"speculative_config": models.NGRAM | {"method": method}}
            kinds[ARMS[method].server] = Stock, best, drafting
        servers = {
            name: stack.enter_context(closing(kind(name, logs, given, engine | more)))
            for name, (kind, given, more) in kinds.items()
            if name in wanted
        }
        for server in servers.values():
            server.wait_until_ready()
            if rank and isinstance(server, Ours):
                asyncio.run(server.push(*adapters[0]))
        gc.freeze()  # Going through torch's objects would hold this client up in some rounds.
        for row, workload in workloads.items():
            if row in _WITH_PLAIN_PEER:
                pair = [servers[OURS], servers[PEER]]
                asyncio.run(comparison.with_plain_peer(row, workload, pair))
            else:
                asyncio.run(
                    comparison.rates(f"{shape} {row}", workload, [OURS, *arms[row]], servers)
                )


if __name__ == "__main__":
    cyclopts.run(main)
