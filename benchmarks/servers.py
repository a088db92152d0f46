"""rollserve and stock vLLM behind one interface, on loopback."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import numpy as np
import psutil
import torch
from pydantic_core import from_json
from safetensors.torch import save_file

import rollserve
from tests.support.ports import free_port

Drawn = tuple[list[int], list[int], list[float]]
"""A sample: its prompt, its tokens and their logprobs."""
Prompt = tuple[list[int], dict[str, Any]]
"""Its tokens, and the sampling fields that are its own."""

VLLM_COMMAND = "vllm.entrypoints.cli.main"
PEER_PYTHON = os.environ.get("PEER_PYTHON", sys.executable)
"""That of an environment with the vLLM to compare with, which may be newer than ours."""

_START_SECONDS = 900
_REQUEST_SECONDS = 600


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *value]
        else:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


class Server:
    health = ""

    def __init__(self, name: str, logs: Path) -> None:
        self.name = name
        self.port, self.key = free_port(), os.urandom(16).hex()
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = logs / name.replace(" ", "-")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def launch(self, python: str, arguments: list[str], environment: dict[str, str]) -> None:
        paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "STEP_CLOCK_SIDE": type(self).__name__,
            "STEP_CLOCK": str(self.folder / "steps"),
        }
        self._launched_at = time.monotonic()
        with (self.folder / "output.log").open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", *arguments],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        with httpx.Client(trust_env=False) as http:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(self.url + self.health).is_success:
                        self.start_seconds = time.monotonic() - self._launched_at
                        return
                time.sleep(0.1)
        log = (self.folder / "output.log").read_text()
        errors = "\n".join(line for line in log.splitlines() if "Error" in line)
        raise RuntimeError(f"{self.name} did not start:\n{errors[:2000]}\n{log[-1000:]}")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def post(self, path: str, bodies: list[dict[str, Any]]) -> list[Any]:
        """All at once. httpx would be the limit with hundreds of connections."""

        async def one(body: dict[str, Any]) -> Any:
            async with http.post(path, json=body) as reply:
                if not reply.ok:
                    raise RuntimeError(f"{self.name} {path}: {await reply.text()}")
                data = await reply.read()
            return from_json(data) if reply.content_type == "application/json" else None

        async with aiohttp.ClientSession(
            self.url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=aiohttp.ClientTimeout(_REQUEST_SECONDS),
        ) as http:
            return await asyncio.gather(*map(one, bodies))

    async def complete(
        self, prompts: list[Prompt], policy: str | None, **sampling: Any
    ) -> list[Drawn]:
        """Through the OpenAI route, with a request for each prompt."""
        body = {"model": policy or "base", "logprobs": 0, "return_token_ids": True} | sampling
        body["return_tokens_as_token_ids"] = True
        replies = await self.post(
            "/v1/completions", [body | own | {"prompt": ids} for ids, own in prompts]
        )
        return [
            (prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
            for (prompt, _), reply in zip(prompts, replies, strict=True)
            for choice in reply["choices"]
        ]

    def metric(self, name: str) -> float:
        headers = {"Authorization": f"Bearer {self.key}"}
        lines = httpx.get(f"{self.url}/metrics", headers=headers, trust_env=False).text.splitlines()
        return sum(
            float(each.split()[-1]) for each in lines if each.startswith(f"vllm:{name}_total")
        )

    @contextmanager
    def beside_a_busy_loop(self) -> Iterator[None]:
        """All threads of the engine core get one CPU, which they share with that."""
        threads = psutil.Process(int((self.folder / "pid").read_text())).threads()
        cpus = os.sched_getaffinity(0)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            try:
                for thread in [loop.pid, *(each.id for each in threads)]:
                    os.sched_setaffinity(thread, [max(cpus)])
                yield
            finally:
                loop.kill()
                for each in threads:
                    os.sched_setaffinity(each.id, cpus)

    def steps(self) -> np.ndarray:
        """When each step was begun, on the monotonic clock. Those of a burst have one time."""
        return np.fromfile(self.folder / "steps")

    def median_step(self, since: int) -> float:
        times, counts = np.unique(self.steps()[since:], return_counts=True)
        return float(np.median(np.diff(times) / counts[:-1]))


class Ours(Server):
    health = "/readyz"

    def __init__(
        self, name: str, logs: Path, settings: dict[str, Any], engine: dict[str, Any], **env: str
    ) -> None:
        super().__init__(name, logs)
        self._store = self.folder / "store"
        self._pusher = rollserve.Client(self.url, admin_key=self.key)
        own = {"port": self.port, "grpc_port": free_port(), "store": self._store}
        own["served_model_name"] = "base"
        self.launch(
            sys.executable,
            ["rollserve", "serve", *_flags(settings | own | {"engine_args": engine})],
            {
                "ROLLSERVE_ADMIN_KEY": self.key,
                "ROLLSERVE_API_KEY": os.urandom(16).hex(),
                "XDG_STATE_HOME": str(self.folder),
                **env,
            },
        )

    def wait_until_ready(self) -> None:
        super().wait_until_ready()
        with rollserve.Client(self.url, admin_key=self.key) as client:
            print(f"{self.name}: {client.status().replicas[0].engine}", flush=True)

    def client(self) -> rollserve.AsyncClient:
        return rollserve.AsyncClient(self.url, admin_key=self.key)

    async def push(self, weights: Any, config: dict[str, Any] | None) -> str:
        return f"bench@{await asyncio.to_thread(self._pusher.push, 'bench', weights, config)}"

    def sent_share(self) -> float:
        newest = self._pusher.policy("bench").versions[-1]
        return newest.sent_bytes / newest.size

    async def draw(self, prompts: list[Prompt], policy: str | None, **sampling: Any) -> list[Drawn]:
        async with self.client() as client:
            asked = [{"token_ids": ids, "sampling": own} for ids, own in prompts]
            groups = await client.rollout(asked, policy=policy, **sampling)
        return [
            (group.prompt_token_ids, sample.token_ids, sample.logprobs)
            for group in groups
            for sample in group.samples
        ]

    def close(self) -> None:
        self._pusher.close()
        super().close()
        shutil.rmtree(self._store, ignore_errors=True)


class Stock(Server):
    health = "/health"
    draw = Server.complete

    def __init__(
        self, name: str, logs: Path, settings: dict[str, Any], engine: dict[str, Any], **env: str
    ) -> None:
        super().__init__(name, logs)
        self._adapters = Path(tempfile.mkdtemp(dir="/dev/shm"))
        own = {
            "host": "127.0.0.1",
            "port": self.port,
            "served_model_name": "base",
            "enable_lora": True,
            "logprobs_mode": "processed_logprobs",
            "generation_config": "vllm",
            "disable_uvicorn_access_log": None,
        }
        flags = [flag.removesuffix("=None") for flag in _flags(own | settings | engine)]
        environment = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"} | env
        if "api_server_count" not in settings:  # With several, it takes adapters only at the start.
            environment["VLLM_SERVER_DEV_MODE"] = "1"  # For its routes that reload weights.
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if torch.cuda.is_available():
            flags.remove(f"--model={settings['model']}")
            command = [VLLM_COMMAND, "serve", str(settings["model"])]
        else:  # The CPU build lacks that command.
            command = ["vllm.entrypoints.openai.api_server"]
        self.launch(PEER_PYTHON, [*command, *flags], environment)

    async def push(self, tensors: dict[str, Any], config: dict[str, Any]) -> str:
        folder = Path(tempfile.mkdtemp(dir=self._adapters))
        await asyncio.to_thread(save_adapter, folder, tensors, config)
        await self.post(
            "/v1/load_lora_adapter", [{"lora_name": folder.name, "lora_path": str(folder)}]
        )
        return folder.name

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._adapters)


def save_adapter(folder: Path, tensors: dict[str, Any], config: dict[str, Any]) -> None:
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
