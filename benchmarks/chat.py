"""Rows of `throughput` for a fleet that also serves people: chats, and vLLM's own load test."""

import asyncio
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.figures import Figures
from benchmarks.servers import VLLM_COMMAND, Server
from benchmarks.workloads import Workload

_LOAD_TEST = {"num-prompts": 256, "max-concurrency": 64, "random-input-len": 512}
_LOAD_TEST |= {"random-output-len": 128}
_LOAD_FIGURES = ("output_throughput", "median_ttft_ms", "median_itl_ms", "median_e2el_ms")


async def beside_batch(server: Any, workload: Workload, policy: str, figures: Figures) -> None:
    """Short chats follow each other for as long as the batch runs, its prefill included."""
    rate = await workload.run(server, policy)
    figures.note("chat, the batch alone, tokens/s", server.name, rate)
    for kind, tokens in {"short chats": 64, "one long chat": workload.new_tokens}.items():
        headers, chats = {"Authorization": f"Bearer {server.key}"}, []
        async with httpx.AsyncClient(base_url=server.url, headers=headers, trust_env=False) as http:
            batch = asyncio.create_task(workload.run(server, policy))
            before = len(server.steps())
            while len(server.steps()) == before:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            while not (chats and (batch.done() or tokens == workload.new_tokens)):
                chats.append(await _chat(http, policy, tokens))
        firsts = [each[1] - each[0] for each in chats]
        gaps = np.hstack([np.diff(each[1:]) for each in chats])
        for figure, value in {
            "the batch, tokens/s": await batch,
            "first token, median, ms": np.median(firsts) * 1000,
            "first token, slowest, ms": max(firsts) * 1000,
            "between chunks, median, ms": np.median(gaps) * 1000,
            "median step, ms": server.median_step(before) * 1000,
        }.items():
            figures.note(f"{kind}, {figure}", server.name, value)


async def _chat(http: httpx.AsyncClient, policy: str, tokens: int) -> list[float]:
    """When it was sent, and when each piece of text came."""
    messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "Tell me more. " * 30}]
    body = {"model": policy, "messages": messages, "max_tokens": tokens, "ignore_eos": True}
    times = [time.monotonic()]
    async with http.stream(
        "POST", "/v1/chat/completions", json=body | {"stream": True}, timeout=None
    ) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else []
            if any(each["delta"].get("content") for each in choices):
                times.append(time.monotonic())
    return times


def load_test(server: Server, model: Path, policy: str, figures: Figures) -> None:
    """`vllm bench serve`, with prompts that no earlier round had."""
    result = server.folder / "load-test.json"
    options = _LOAD_TEST | {"base-url": server.url, "model": policy, "tokenizer": model}
    options |= {"seed": time.monotonic_ns() % 2**31, "result-filename": result}
    options |= {"dataset-name": "random", "percentile-metrics": "ttft,itl,e2el"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [sys.executable, "-m", VLLM_COMMAND, "bench", "serve", "--save-result", *flags],
        env=os.environ | {"OPENAI_API_KEY": server.key},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    if (found := json.loads(result.read_text()))["completed"] != _LOAD_TEST["num-prompts"]:
        raise RuntimeError(f"{server.name} failed some of the load test's requests")
    for figure in _LOAD_FIGURES:
        figures.note(f"load, {figure}", server.name, found[figure])
