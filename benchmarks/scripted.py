"""The real application on a private Ray, around engines that only pretend."""

import os
import tempfile
import time
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

import rollserve
from rollserve.core.columns import Columns
from rollserve.core.jobs import Chunk, Finish, GroupJob, SampleJob
from rollserve.core.model import ModelCard, ModelIdentity, ModelRecord, Module
from rollserve.core.pacing import breathe
from rollserve.core.status import EngineBuild
from rollserve.fleet.local import private_environment
from rollserve.settings import Settings
from tests.support.ports import free_port

HARDWARE = f"{len(os.sched_getaffinity(0))} CPU cores"
VOCAB = 49_152
CONFIG = {"r": 1, "lora_alpha": 1}

_CHUNK_TOKENS = 32
_WIDTH = 262_144


class Served(NamedTuple):
    url: str
    grpc_url: str


class Pretence:
    """A subclass adds `generate`."""

    dead = False
    build = EngineBuild(vllm="none", tuned=False)
    record = ModelRecord(
        card=ModelCard(
            identity=ModelIdentity(name="scripted", fingerprint=""),
            dtype="float32",
            vocab_size=VOCAB,
            eos_token_ids=[0],
            max_model_len=100_000,
            max_lora_rank=128,
            max_loras=8,
            max_sequences=1024,
        ),
        modules={"layer": Module(target="layer", in_features=_WIDTH, out_features=_WIDTH)},
    )

    async def load(self, version: Any) -> None: ...

    async def unload(self, loaded: Any) -> None: ...

    async def abort(self, request_ids: Collection[str]) -> None: ...

    async def ping(self) -> None: ...

    def metrics(self) -> list[Any]:
        return []

    def stop(self) -> None: ...


class Instant(Pretence):
    """It takes no time, and paces its outputs as the real engine does."""

    async def generate(
        self, _: str, job: GroupJob, sample: SampleJob, loaded: Any, rank: int
    ) -> AsyncGenerator[Chunk]:
        for left in range(job.max_tokens, 0, -_CHUNK_TOKENS):
            await breathe()
            yield chunk(job, sample, min(left, _CHUNK_TOKENS), last=left <= _CHUNK_TOKENS)


@cache
def _random_columns(top: int) -> Columns:
    chance, count = np.random.default_rng(0), _CHUNK_TOKENS
    return Columns.of(
        token_ids=chance.integers(VOCAB, size=count),
        logprobs=np.log(chance.random(count)),
        top_ids=chance.integers(VOCAB, size=count * top),
        top_logprobs=np.log(chance.random(count * top)),
    )


def chunk(job: GroupJob, sample: SampleJob, tokens: int, last: bool) -> Chunk:
    columns = _random_columns(job.sampling.logprobs)[:tokens]
    return Chunk(sample.index, columns, Finish("length") if last else None)


def adapter(rank: int = 1) -> dict[str, Any]:
    return {
        "layer.lora_A.weight": np.ones((rank, _WIDTH), np.float32),
        "layer.lora_B.weight": np.ones((_WIDTH, rank), np.float32),
    }


def push_policies(url: str, *names: str) -> None:
    with rollserve.Client(url) as client:
        for name in names:
            client.push(name, adapter(), CONFIG)


def find_process(title: str) -> psutil.Process:
    children = psutil.Process().children(recursive=True)
    (found,) = (each for each in children if title in " ".join(each.cmdline()))
    return found


@contextmanager
def serving(
    backend: type[Pretence], replicas: int, tokenizer: str | None = None, **build: Any
) -> Iterator[Served]:
    """Ray reads its variables on import, so call this before importing it."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        from tokenizers import Tokenizer, models

        if tokenizer is None:
            Tokenizer(models.BPE()).save(f"{folder}/tokenizer.json")
        else:
            from transformers import AutoTokenizer

            AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        Path(folder, "config.json").write_text('{"model_type": "llama"}')
        os.environ.update(
            private_environment(Path(folder)), PYTHONPATH=str(Path(__file__).parents[1])
        )
        import ray
        from ray import serve

        from rollserve.fleet import app
        from rollserve.fleet.replica import Replica

        class Scripted(Replica):
            async def start_backend(self, settings: Settings, rank: int) -> Any:
                return backend()

        settings = Settings(
            model=folder,
            replicas=replicas,
            auth=False,
            served_model_name="base",
            port=free_port(),
            grpc_port=free_port(),
            store=f"{folder}/store",
            log_file=f"{folder}/log",
            longest_rollout_seconds=1,
        )
        ray.init("local", include_dashboard=False, num_cpus=1, num_gpus=replicas, _temp_dir=folder)
        try:
            serve.start(
                http_options={"port": settings.port},
                grpc_options={
                    "port": settings.grpc_port,
                    "grpc_servicer_functions": app.GRPC_SERVICES,
                },
                logging_config=app.LOGGING,
            )
            serve.run(app.build(settings, Scripted, **build), name="rollserve")
            url = f"http://127.0.0.1:{settings.port}"
            with rollserve.Client(url) as client:
                client.rollout([[1]], max_tokens=1, detokenize=True)  # This loads the tokenizer.
            time.sleep(1)
            yield Served(url, f"grpc://127.0.0.1:{settings.grpc_port}")
        finally:
            ray.shutdown()
