"""The way into a worker for an adapter.

vLLM's `add_lora` reads, casts and pins an adapter on the engine's loop, and decoding stops
meanwhile. Here a thread does that, and the loop only copies the result into its slot.
"""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.utils.platform_utils import is_pin_memory_available

from rollserve.core.limits import PART_BYTES
from rollserve.engine.plain_adapter import WEIGHTS_FILE
from rollserve.weights.tensors import TensorFile

_READERS = 4


class Stage:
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
        with (folder / WEIGHTS_FILE).open("rb") as file, ThreadPoolExecutor(_READERS) as readers:

            def read(start: int) -> int:
                return os.preadv(file.fileno(), [buffer[start : start + PART_BYTES]], start)

            size = sum(readers.map(read, range(0, file.seek(0, os.SEEK_END), PART_BYTES)))
        weights = TensorFile([buffer[:size]])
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
            weights_mapper=self._manager.name_mapper,
        )
