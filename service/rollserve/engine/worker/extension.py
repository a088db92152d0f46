"""Runs in each vLLM worker, as its `worker_extension_cls`.

Each call imports what it alone needs of vLLM, so a release that lacks it still serves the others.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from rollserve.engine import compat
from rollserve.engine.worker import reporting

_OWNER_POLL_SECONDS = 1.0

_log = logging.getLogger(__name__)

# This import is all that vLLM runs of ours before it loads the model.
compat.keep_loaded_biases()
compat.start_without_expert_adapters()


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


class WorkerExtension:
    """vLLM mixes this into its worker. The prefix keeps the names apart."""

    model_runner: Any

    def rollserve_attach(self, owner_pid: int) -> dict[str, Any]:
        threading.Thread(target=_exit_with, args=[psutil.Process(owner_pid)], daemon=True).start()
        reporting.install(self.model_runner)
        if self.model_runner.lora_config is None:
            return {"modules": {}}
        from rollserve.engine.worker.modules import describe_layers, mend_references, unwrap_head

        self._rollserve_manager = self.model_runner.lora_manager._adapter_manager
        unwrap_head(self._rollserve_manager)
        mend_references(self._rollserve_manager)
        return describe_layers(self._rollserve_manager)

    def rollserve_kernels(self) -> list[str]:
        return getattr(self.model_runner, "kernels", [])

    def rollserve_reserve_stage(self, size: int) -> None:
        from rollserve.engine.worker.stage import Stage

        self._rollserve_stage = Stage(self._rollserve_manager, size)

    def rollserve_stage(self, adapter_id: int, folder: str) -> None:
        self._rollserve_stage.begin(adapter_id, folder)

    def rollserve_staged(self) -> bool:
        return self._rollserve_stage.done()

    def rollserve_commit(self) -> str | None:
        return _failure(self._rollserve_stage.commit)

    def rollserve_replace(self, files: list[str], record: str, scale: float) -> str | None:
        from rollserve.engine.worker.reload import replace_weights

        return _failure(lambda: replace_weights(self.model_runner, files, record, scale))
