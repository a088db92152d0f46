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
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

from rollserve.engine import compat
from rollserve.engine.worker import reporting

_OWNER_POLL_SECONDS = 1.0

_log = logging.getLogger(__name__)


def _with_our_layers(runner: Any, *args: Any, **kwargs: Any) -> Any:
    """Before the model is compiled, since its graph keeps the layers that it had then."""
    from rollserve.engine.worker import modules, own_layers

    model = _load_lora_model(runner, *args, **kwargs)
    modules.prepare_layers(manager := runner.lora_manager._adapter_manager)
    runner.ends = own_layers.Ends(manager)
    return model


# This import is all that vLLM runs of ours before it loads the model.
_load_lora_model = LoRAModelRunnerMixin.load_lora_model
LoRAModelRunnerMixin.load_lora_model = _with_our_layers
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
    rank: int

    def rollserve_attach(self, owner_pid: int) -> dict[str, Any]:
        threading.Thread(target=_exit_with, args=[psutil.Process(owner_pid)], daemon=True).start()
        reporting.install(runner := self.model_runner, first_rank=self.rank == 0)
        if runner.lora_config is None:
            return {"modules": {}}
        from rollserve.engine.worker import modules

        self._rollserve_manager = manager = runner.lora_manager._adapter_manager
        experts = modules.adapt_experts(manager, runner.model_config.hf_text_config)
        return modules.describe_layers(manager, runner.ends) | {"experts": experts}

    def rollserve_capture_routing(self) -> tuple[int, int] | str:
        from rollserve.engine.worker.routing import capture_routing

        return capture_routing(self.model_runner)

    def rollserve_extras(self, asked: dict[str, Any]) -> dict[str, Any]:
        extras = self.model_runner.extras
        return {key: extras.take(key, *each) for key, each in asked.items()} if extras else {}

    def rollserve_kernels(self, drafts: bool) -> list[str]:
        if drafts and hasattr(self.model_runner, "allow_bursts"):
            self.model_runner.allow_bursts()
        return getattr(self.model_runner, "kernels", [])

    def rollserve_reserve_stage(self, size: int) -> None:
        from rollserve.engine.worker.stage import Stage

        self._rollserve_stage = Stage(self._rollserve_manager, size)

    def rollserve_stage(self, adapter_id: int, folder: str) -> None:
        self._rollserve_stage.begin(adapter_id, folder)

    def rollserve_staged(self) -> bool:
        return self._rollserve_stage.done()

    def rollserve_commit(self) -> bool | str:
        """False while the adapter is being read. A text says why it failed."""
        return self._rollserve_stage.done() and (_failure(self._rollserve_stage.commit) or True)

    def rollserve_measure(self) -> dict[str, float]:
        from rollserve.engine.worker.reload import measure_layers

        return measure_layers(self.model_runner.get_model())

    def rollserve_replace(self, files: list[str], record: str, scale: float) -> str | None:
        from rollserve.engine.worker.reload import replace_weights

        return _failure(lambda: replace_weights(self.model_runner, files, record, scale))
