"""Takes a version from the registry into the engine, and out again."""

import asyncio
import itertools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.core.model import FrozenTensor, ModelRecord
from rollserve.core.policies import VersionId
from rollserve.engine.plain_adapter import DTYPE_CODES, write_plain_adapter
from rollserve.errors import RollserveError
from rollserve.proof.probes import ADAPTER_CONFIG
from rollserve.weights import adapters, frozen
from rollserve.weights.tensors import TensorSpec

Fetch = Callable[[VersionId], Awaitable[tuple[dict[str, Any], list[Any]]]]

_STAGE_POLL_SECONDS = 0.005


def sample_base(files: list[Path], quantized: bool) -> dict[str, FrozenTensor]:
    """Quantizing may move scales into any other tensor, but leaves the embeddings."""
    found = {}
    for path in files:
        safe = path.suffix == ".safetensors"
        # Safetensors are mapped, so only the samples are read.
        tensors = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
        for name, tensor in tensors.items():
            spec = TensorSpec(name, DTYPE_CODES.get(tensor.dtype, ""), tuple(tensor.shape))
            if (wanted := frozen.elements(spec)) and (frozen.is_embedding(name) or not quantized):
                found[frozen.plain_name(name)] = _frozen(spec, tensor.reshape(-1)[wanted])
    if "embed_tokens.weight" in found:  # A tied head is not saved.
        found.setdefault("lm_head.weight", found["embed_tokens.weight"])
    return found


def _frozen(spec: TensorSpec, sample: torch.Tensor) -> FrozenTensor:
    forms = (sample.to(kind) for kind in (torch.float32, torch.bfloat16, torch.float16))
    sums = {frozen.checksum(spec, each.tolist()) for each in forms}
    return FrozenTensor(
        checksums=sorted(sums), values=sample[: frozen.VALUES].nan_to_num().tolist()
    )


class Loader:
    def __init__(self, llm: AsyncLLM, record: ModelRecord, fetch: Fetch) -> None:
        self._llm = llm
        self._record = record
        self._fetch = fetch
        self._ids = itertools.count(1)
        self._stage = asyncio.Lock()
        self._stage_folder = tempfile.TemporaryDirectory(prefix="rollserve-adapter-")

    async def prepare(self) -> None:
        if self._record.modules:
            size = adapters.max_adapter_bytes(self._record, self._dtype.itemsize)
            await self._llm.collective_rpc("reserve_stage", args=(size,))

    async def load(self, version: VersionId) -> LoRARequest:
        return await self._load(str(version), *await self._fetch(version))

    async def unload(self, adapter: LoRARequest) -> None:
        await self._llm.remove_lora(adapter.lora_int_id)

    @asynccontextmanager
    async def probe(self, weights: bytes) -> AsyncIterator[LoRARequest]:
        adapter = await self._load("probe", ADAPTER_CONFIG, [weights])
        yield adapter
        await self.unload(adapter)

    async def _load(self, name: str, config: dict[str, Any], parts: list[Any]) -> LoRARequest:
        async with self._stage:
            folder = self._stage_folder.name
            await asyncio.to_thread(
                write_plain_adapter, Path(folder), config, parts, self._record, self._dtype
            )
            # The prefix cache is keyed by the name, which never means other weights. vLLM would
            # read the folder only after evicting the adapter, which it never has to.
            await self._load_staged(adapter := LoRARequest(name, next(self._ids), folder))
        return adapter

    @property
    def _dtype(self) -> torch.dtype:
        return self._llm.vllm_config.lora_config.lora_dtype

    async def _load_staged(self, adapter: LoRARequest) -> None:
        call = self._llm.collective_rpc
        await call("begin_staging", args=(adapter.lora_int_id, adapter.lora_path))
        # All ranks must commit in one call. A lone rank is not asked first, since each call waits
        # for the engine's step.
        alone = self._llm.vllm_config.parallel_config.world_size == 1
        while not (alone or all(await call("has_staged"))):  # noqa: ASYNC110
            await asyncio.sleep(_STAGE_POLL_SECONDS)
        while not all(outcomes := await call("commit_staged")):  # noqa: ASYNC110
            await asyncio.sleep(_STAGE_POLL_SECONDS)
        if failure := next((each for each in outcomes if each is not True), None):
            await self.unload(adapter)
            raise RollserveError(f"the engine could not load {adapter.lora_name}: {failure}")
