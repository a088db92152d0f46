"""The `worker_cls`: it builds our runner, and answers the calls of the replica's process."""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import FullAttentionSpec

if current_platform.is_cpu():  # Importing it replaces CUDA's streams and events for the rest.
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker

from rollserve.engine import patches
from rollserve.engine.messages import Options
from rollserve.engine.runner import attention, modules, recurrent, reload
from rollserve.engine.runner.runner import ModelRunner
from rollserve.engine.runner.stage import Stage

_OWNER_POLL_SECONDS = 1.0

_log = logging.getLogger(__name__)


class Worker(StockWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        options = Options.of(vllm_config)
        patches.apply(options.patches, patches.Place.WORKER)
        if options.kernels and not vllm_config.speculative_config:
            attention.register()
            recurrent.register(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        super().init_device()
        if current_platform.is_cpu():  # That worker has no hook for its runner.
            self.model_runner = self._make_model_runner()

    def _make_model_runner(self) -> ModelRunner:
        return ModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        """For the KV cache."""
        available, runner = int(super().determine_available_memory()), self.model_runner
        if runner.options.full_weights and not self.cache_config.kv_cache_memory_bytes:
            return available - reload.bytes_in_flight(runner.get_model(), self.vllm_config)
        return available

    def attach(self, owner_pid: int) -> dict[str, Any]:
        """Ties this process's life to the replica's. Gives the layers that adapters can change."""
        threading.Thread(target=_exit_with, args=[psutil.Process(owner_pid)], daemon=True).start()
        adapters = self.model_runner.adapters
        return {"modules": {}} if adapters is None else modules.describe_layers(adapters)

    def describe_build(self) -> dict[str, Any]:
        """Fields of `EngineBuild`."""
        runner = self.model_runner
        found = {"kernels": runner.kernels, "multi_step": runner.takes_bursts}
        specs = [group.kv_cache_spec for group in runner.kv_cache_config.kv_cache_groups]
        growing = [each for each in specs if isinstance(each, FullAttentionSpec)]
        if blocks_per_token := sum(1 / each.block_size for each in growing):
            # Beside its last block, recurrent state takes one for the prefix cache.
            fixed = sum(
                1 + (getattr(each, "sliding_window", None) or each.block_size) / each.block_size
                for each in specs
                if each not in growing
            )
            found["cache_tokens"] = int(runner.kv_cache_config.num_blocks / blocks_per_token)
            found["cache_tokens_per_sample"] = int(fixed / blocks_per_token)
        return found

    def reserve_stage(self, size: int) -> None:
        self._stage = Stage(self.model_runner.adapters, size)

    def begin_staging(self, adapter_id: int, folder: str) -> None:
        self._stage.begin(adapter_id, folder)

    def has_staged(self) -> bool:
        return self._stage.done()

    def commit_staged(self) -> bool | str:
        """False while the adapter is being read. A text says why it failed."""
        return self._stage.done() and (_failure(self._stage.commit) or True)

    def measure_layers(self) -> dict[str, float]:
        return reload.measure_layers(self.model_runner.get_model())

    def replace_weights(self, files: list[str], record: str, scale: float) -> str | None:
        return _failure(lambda: reload.replace_weights(self.model_runner, files, record, scale))


def _failure(work: Callable[[], None]) -> str | None:
    """Raising on one rank would leave the others' replies unread."""
    try:
        work()
    except Exception as error:
        _log.exception("could not load weights")
        return str(error) or type(error).__name__
    return None


def _exit_with(owner: psutil.Process) -> None:
    """An engine that outlived its replica would keep the GPU from the replacement."""
    try:
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_OWNER_POLL_SECONDS)
    finally:
        os._exit(1)
