"""rollserve and stock vLLM behind one interface, on loopback."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from safetensors.torch import save_file

import rollserve

Drawn = tuple[list[int], list[int], list[float]]
"""A sample: its prompt, its tokens and their logprobs."""

_START_SECONDS = 900
_REQUEST_SECONDS = 600


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


class Server:
    health = ""

    def __init__(self, name: str, logs: Path) -> None:
        self.name = name
        self.port = _free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = logs / name.replace(" ", "-")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def launch(self, arguments: list[str], environment: dict[str, str]) -> None:
        paths = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")]
        environment |= {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "STEP_CLOCK": str(self.folder / "steps"),
        }
        with (self.folder / "output.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(self.url + self.health, trust_env=False).is_success:
                    return
            time.sleep(1)
        log = (self.folder / "output.log").read_text()
        raise RuntimeError(f"{self.name} did not start:\n{log[-3000:]}")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def steps(self) -> np.ndarray:
        """When each engine step began, on the monotonic clock."""
        return np.fromfile(self.folder / "steps")


class Ours(Server):
    health = "/readyz"

    def __init__(
        self, name: str, logs: Path, settings: dict[str, Any], engine: dict[str, Any]
    ) -> None:
        super().__init__(name, logs)
        self._store = tempfile.mkdtemp()
        own = {"port": self.port, "grpc_port": _free_port(), "store": self._store}
        self._key = os.urandom(16).hex()
        self.launch(
            ["rollserve", "serve", *_flags(settings | own | {"engine_args": engine})],
            {
                "ROLLSERVE_ADMIN_KEY": self._key,
                "ROLLSERVE_API_KEY": os.urandom(16).hex(),
                "XDG_STATE_HOME": str(self.folder),
            },
        )

    def client(self) -> rollserve.AsyncClient:
        return rollserve.AsyncClient(self.url, admin_key=self._key)

    async def push(self, tensors: dict[str, Any], config: dict[str, Any]) -> str:
        async with self.client() as client:
            return f"bench@{await client.push('bench', tensors, config)}"

    async def draw(
        self, prompts: list[list[int]], policy: str | None, **sampling: Any
    ) -> list[Drawn]:
        async with self.client() as client:
            groups = await client.rollout(prompts, policy=policy, **sampling)
        return [
            (group.prompt_token_ids, sample.token_ids, sample.logprobs)
            for group in groups
            for sample in group.samples
        ]

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._store)


class Stock(Server):
    health = "/health"

    def __init__(
        self, name: str, logs: Path, settings: dict[str, Any], engine: dict[str, Any]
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
        flags = [flag.removesuffix("=None") for flag in _flags(settings | engine | own)]
        self.launch(
            ["vllm.entrypoints.openai.api_server", *flags],
            {
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
                "VLLM_HOST_IP": "127.0.0.1",
                "VLLM_NO_USAGE_STATS": "1",
            },
        )

    async def push(self, tensors: dict[str, Any], config: dict[str, Any]) -> str:
        folder = Path(tempfile.mkdtemp(dir=self._adapters))
        await asyncio.to_thread(save_file, tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
        await self._post(
            "/v1/load_lora_adapter", [{"lora_name": folder.name, "lora_path": str(folder)}]
        )
        return folder.name

    async def draw(
        self, prompts: list[list[int]], policy: str | None, **sampling: Any
    ) -> list[Drawn]:
        """Through the OpenAI route."""
        body = sampling | {"model": policy or "base", "logprobs": 0, "return_token_ids": True}
        body["return_tokens_as_token_ids"] = True
        replies = await self._post("/v1/completions", [body | {"prompt": ids} for ids in prompts])
        return [
            (prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
            for prompt, reply in zip(prompts, replies, strict=True)
            for choice in reply.json()["choices"]
        ]

    async def draw_tokens(
        self, prompts: list[list[int]], policy: str | None, **sampling: Any
    ) -> list[Drawn]:
        """Through the token route, without detokenizing. Output kind 2 holds all until the end."""
        sampling |= {"logprobs": 0, "detokenize": False, "output_kind": 2}
        body = {"model": policy or "base", "sampling_params": sampling}
        bodies = [body | {"token_ids": ids} for ids in prompts]
        replies = await self._post("/inference/v1/generate", bodies)
        return [
            (prompt, choice["token_ids"], [at["logprob"] for at in choice["logprobs"]["content"]])
            for prompt, reply in zip(prompts, replies, strict=True)
            for choice in reply.json()["choices"]
        ]

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._adapters)

    async def _post(self, path: str, bodies: list[dict[str, Any]]) -> list[httpx.Response]:
        async with httpx.AsyncClient(
            base_url=self.url, timeout=_REQUEST_SECONDS, trust_env=False
        ) as http:
            replies = await asyncio.gather(*(http.post(path, json=body) for body in bodies))
        for reply in replies:
            if not reply.is_success:
                raise RuntimeError(f"{self.name} {path}: {reply.text}")
        return replies
