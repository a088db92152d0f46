"""verl's calls, one for each sample, beside the same samples as one batch of the SDK.

    tests/clients/install && python -m benchmarks.verl_calls

The engine takes no time. verl runs in its own environment, on a Ray of its own. The most that any
plug-in can reach is that of verl's calls to an actor that has its answer ready.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cyclopts
import numpy as np

import rollserve
from benchmarks.figures import OURS, Figures, alternating

_PROMPTS, _SAMPLES, _TOKENS = 250, 8, 512
_PYTHON = Path(__file__).parents[1] / ".venv/clients/verl/bin/python"


class _Ready:
    def __init__(self, output: object) -> None:
        self._output = output

    async def generate(self, **_: object) -> object:
        return self._output


async def measure(url: str, model: str, rounds: int) -> None:
    import ray
    import torch
    from verl.workers.rollout.llm_server import LLMServerClient
    from verl.workers.rollout.replica import TokenOutput
    from verl.workers.rollout.router import get_router_handle

    from tests.support.verl_run import configure, make_pusher, start_manager

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    lengths = [f"rollout.{part}_length={_TOKENS}" for part in ("prompt", "response")]
    manager = await start_manager(config := configure(url, model, *lengths, "model.lora_rank=1"))
    output = TokenOutput(token_ids=list(range(_TOKENS)), log_probs=[-1.0] * _TOKENS)
    ready = ray.remote(_Ready).options(num_cpus=0).remote(output)
    alone = LLMServerClient(config, get_router_handle(servers={"ready": ready}))
    ours = rollserve.AsyncClient(url)
    shapes = {"layer.lora_A.weight": (1, 2**18), "layer.lora_B.weight": (2**18, 1)}
    tensors = ((name, torch.ones(shape)) for name, shape in shapes.items())
    await make_pusher(config).update_weights(tensors, {"r": 1, "lora_alpha": 1})

    async def batch(prompts: list[list[int]]) -> int:
        groups = await ours.rollout(prompts, policy="verl", n=_SAMPLES, max_tokens=_TOKENS)
        return sum(len(sample.logprobs) for group in groups for sample in group.samples)

    async def calls(theirs: LLMServerClient, prompts: list[list[int]]) -> int:
        asked = (
            theirs.generate(str(place), prompt_ids=ids, sampling_params={"logprobs": True})
            for place, ids in enumerate(each for each in prompts for _ in range(_SAMPLES))
        )
        return sum(len(output.log_probs) for output in await asyncio.gather(*asked))

    figures = Figures(f"{os.cpu_count()} CPU cores", None)
    arms = [(OURS, partial(calls, manager.get_client())), ("one batch", batch)]
    arms.append(("verl alone", partial(calls, alone)))
    for number, (arm, run) in enumerate(alternating(arms, rounds + 1)):
        prompts, began = np.random.randint(999, size=(_PROMPTS, _TOKENS)).tolist(), time.monotonic()
        tokens = await run(prompts)
        if number >= len(arms):
            figures.note("tokens/s", arm, tokens / (time.monotonic() - began))
    figures.summarize()


def main(*, rounds: int = 3, url: str | None = None, model: str = "") -> None:
    if url is not None:
        asyncio.run(measure(url, model, rounds))
        return
    from benchmarks.scripted import Instant, serving
    from rollserve.fleet.local import private_environment

    with serving(Instant, replicas=1) as served, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        flags = ["--url", served.url, "--model", folder, "--rounds", str(rounds)]
        variables = os.environ | private_environment(Path(folder))
        command = [_PYTHON, "-m", "benchmarks.verl_calls", *flags]
        sys.exit(subprocess.run(command, env=variables, check=False).returncode)


if __name__ == "__main__":
    cyclopts.run(main)
