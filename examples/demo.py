"""`make demo`: starts a throwaway service, runs grpo.py against it, and cleans up."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The trainer needs room beside the engine, and so short a run is not worth compiling for.
ENGINE_ARGS = (
    '{"kv_cache_memory_bytes": 1073741824, "gpu_memory_utilization": 0.3, "enforce_eager": true,'
    ' "max_num_seqs": 16, "max_num_batched_tokens": 256}'
)


def free_ports() -> Iterator[int]:
    """Below those that the kernel could hand to Ray while it starts."""
    for port in range(28_000, 32_000):
        with suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/readyz", trust_env=False).is_success
    return False


def main() -> int:
    port, grpc_port = islice(free_ports(), 2)
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {
        "ROLLSERVE_URL": url,
        "ROLLSERVE_API_KEY": secrets.token_urlsafe(),
        "ROLLSERVE_ADMIN_KEY": secrets.token_urlsafe(),
    }
    with tempfile.TemporaryDirectory() as store:
        command = [sys.executable, "-m", "rollserve", "serve", "--model", MODEL, "--store", store]
        command += ["--port", str(port), "--grpc-port", str(grpc_port)]
        command += ["--max-model-len", "256", "--max-lora-rank", "8", "--engine-args", ENGINE_ARGS]
        with subprocess.Popen(command, env=environment) as service:
            try:
                while not is_ready(url):
                    if service.poll() is not None:
                        return 1
                    time.sleep(1)
                return subprocess.call(
                    [sys.executable, Path(__file__).with_name("grpo.py")], env=environment
                )
            except KeyboardInterrupt:
                return 130
            finally:
                service.terminate()


if __name__ == "__main__":
    sys.exit(main())
