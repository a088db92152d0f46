"""Runs in each vLLM worker, as its `worker_extension_cls`.

vLLM's `add_lora` reads, casts and pins an adapter on the engine's loop, and decoding stops
meanwhile. Here a thread does that, and the loop only copies the result into its slot.
"""

import logging
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.utils.platform_utils import is_pin_memory_available

from rollserve.core.tensors import TensorFile
from rollserve.engine.modules import adaptable_modules, unwrap_head

WEIGHTS_FILE = "adapter_model.safetensors"

_OWNER_POLL_SECONDS = 1.0

_log = logging.getLogger(__name__)


class _Stage:
    """One adapter on its way in, in a buffer that the next one reuses.

    Allocating pinned memory stalls the GPU's launches, so it is done once. Reuse is safe because
    vLLM reads an adapter's host tensors only to fill its slot, and a slot is never refilled.
    """

    def __init__(self, manager: Any, size: int) -> None:
        self._manager = manager
        self._buffer = torch.empty(size, dtype=torch.uint8, pin_memory=is_pin_memory_available())
        self._copied = torch.cuda.Event() if manager.device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "adapter-stage")
        self._staged: Future[LoRAModel] = Future()

    def begin(self, adapter_id: int, folder: str) -> None:
        self._staged = self._thread.submit(self._read, adapter_id, Path(folder))

    def done(self) -> bool:
        return self._staged.done()

    def commit(self) -> None:
        adapter = self._staged.result()
        self._manager.add_adapter(adapter)
        if ignored := adapter.loras.keys() - self._manager.modules.keys():
            raise ValueError(f"vLLM would ignore the adapter's {min(ignored)}")
        self._manager.activate_adapter(adapter.id)
        if self._copied is not None:
            self._copied.record()

    def _read(self, adapter_id: int, folder: Path) -> LoRAModel:
        if self._copied is not None:
            torch.cuda.set_device(self._manager.device)
            self._copied.synchronize()
        buffer = self._buffer.numpy()
        with (folder / WEIGHTS_FILE).open("rb") as file:
            weights = TensorFile([buffer[: file.readinto(buffer)]])
        dtype = self._manager.lora_config.lora_dtype
        tensors = {
            name: self._buffer.narrow(0, weights.offsets[name], spec.size)
            .view(dtype)
            .view(spec.shape)
            for name, spec in weights.specs.items()
        }
        return LoRAModel.from_lora_tensors(
            adapter_id,
            tensors,
            PEFTHelper.from_local_dir(str(folder), None),
            device="cpu",
            dtype=dtype,
            weights_mapper=getattr(self._manager.model, "hf_to_vllm_mapper", None),
        )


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

    def rollserve_attach(self, owner_pid: int) -> dict[str, dict[str, Any]]:
        threading.Thread(target=_exit_with, args=[psutil.Process(owner_pid)], daemon=True).start()
        if self.model_runner.lora_config is None:
            return {}
        self._rollserve_manager = self.model_runner.lora_manager._adapter_manager
        unwrap_head(self._rollserve_manager)
        modules = adaptable_modules(self._rollserve_manager)
        return {name: module.model_dump() for name, module in modules.items()}

    def rollserve_reserve_stage(self, size: int) -> None:
        self._rollserve_stage = _Stage(self._rollserve_manager, size)

    def rollserve_stage(self, adapter_id: int, folder: str) -> None:
        self._rollserve_stage.begin(adapter_id, folder)

    def rollserve_staged(self) -> bool:
        return self._rollserve_stage.done()

    def rollserve_commit(self) -> str | None:
        """Returns a failure, since raising on one rank would leave the others' replies unread."""
        try:
            self._rollserve_stage.commit()
        except Exception as error:
            _log.exception("could not commit an adapter")
            return str(error)
        return None
