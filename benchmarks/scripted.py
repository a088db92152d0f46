"""The real application on a private Ray, around engines that only pretend."""

import os
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rollserve
from rollserve.core.model import ModelCard, ModelIdentity, ModelRecord
from rollserve.core.status import EngineBuild
from rollserve.fleet.local import private_environment
from rollserve.settings import Settings
from tests.support.ports import free_port

HARDWARE = f"{len(os.sched_getaffinity(0))} CPU cores"


class Pretence:
    """A subclass adds `draw`."""

    dead = False
    build = EngineBuild(vllm="none", tuned=False)
    record = ModelRecord(
        card=ModelCard(
            identity=ModelIdentity(name="scripted", fingerprint=""),
            dtype="float32",
            vocab_size=150_000,
            eos_token_ids=[0],
            max_model_len=100_000,
            max_lora_rank=0,
            max_loras=0,
            max_sequences=1024,
        ),
        modules={},
    )

    async def unload(self, loaded: Any) -> None: ...

    async def abort(self, request_ids: Collection[str]) -> None: ...

    async def ping(self) -> None: ...

    def metrics(self) -> list[Any]:
        return []

    def stop(self) -> None: ...


@contextmanager
def serving(backend: type[Pretence], replicas: int, **build: Any) -> Iterator[str]:
    """Gives the URL. Ray reads its variables on import, so call this before importing it."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        from tokenizers import Tokenizer, models

        Tokenizer(models.BPE()).save(f"{folder}/tokenizer.json")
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
            port=free_port(),
            store=f"{folder}/store",
            log_file=f"{folder}/log",
            longest_rollout_seconds=1,
        )
        ray.init("local", include_dashboard=False, num_cpus=1, num_gpus=replicas, _temp_dir=folder)
        try:
            serve.start(http_options={"port": settings.port}, logging_config=app.LOGGING)
            serve.run(app.build(settings, Scripted, **build), name="rollserve")
            url = f"http://127.0.0.1:{settings.port}"
            with rollserve.Client(url) as client:
                client.rollout([[1]], max_tokens=1, detokenize=True)  # This loads the tokenizer.
            time.sleep(1)
            yield url
        finally:
            ray.shutdown()
