"""Takes a version from the registry into the engine, and out again."""

import asyncio
import itertools
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from rollserve.core.model import FrozenTensor, ModelRecord
from rollserve.core.policies import VersionId
from rollserve.engine.selfcheck import PROBE_CONFIG
from rollserve.errors import RollserveError
from rollserve.weights import adapters, frozen
from rollserve.weights.tensors import ALL_DTYPE_NAMES, TensorFile, TensorSpec, encode_header

Fetch = Callable[[VersionId], Awaitable[tuple[dict[str, Any], list[Any]]]]

WEIGHTS_FILE = "adapter_model.safetensors"
TORCH_DTYPES = {code: getattr(torch, name) for name, code in ALL_DTYPE_NAMES.items()}

_WRITERS = 4
_STAGE_POLL_SECONDS = 0.005
_DTYPE_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}


def write_plain_adapter(
    folder: Path, config: dict[str, Any], parts: list[Any], record: ModelRecord, dtype: torch.dtype
) -> None:
    """Writes the adapter with plain keys, in the engine's dtype, and with its scales folded in.

    No option is left for vLLM to overlook, and both ways of loading get the same numbers.
    """
    weights = TensorFile(parts)
    layers, keys = adapters.plan(config, weights, record), record.first_names()
    sources = {
        f"base_model.model.{key}.lora_{matrix}.weight": (weights.specs[name], scale)
        for layer in layers
        for module in [record.modules[layer.module]]
        for key in filter(None, (keys[module.target], module.twin))
        for matrix, name, scale in (("A", layer.a, 1.0), ("B", layer.b, layer.scale))
    }
    specs = [TensorSpec(key, _DTYPE_CODES[dtype], spec.shape) for key, (spec, _) in sources.items()]
    header = encode_header(specs)
    *offsets, size = itertools.accumulate((spec.size for spec in specs), initial=len(header))
    jobs = list(zip(offsets, sources.values(), strict=True))

    def write(share: int) -> None:
        with (folder / WEIGHTS_FILE).open("r+b") as file:
            for offset, (spec, scale) in jobs[share::_WRITERS]:
                file.seek(offset)
                file.write(
                    _converted(weights.read(spec.name), TORCH_DTYPES[spec.dtype], scale, dtype)
                )

    # Writing over the last adapter spares the kernel finding new pages.
    (folder / WEIGHTS_FILE).touch()
    with (folder / WEIGHTS_FILE).open("r+b") as file:
        file.write(header)
        file.truncate(size)
    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, range(_WRITERS)))
    rank = max(weights.specs[layer.a].shape[0] for layer in layers)
    plain = {"r": rank, "lora_alpha": rank, "target_modules": []}
    (folder / "adapter_config.json").write_text(json.dumps(plain))


def _converted(data: memoryview, given: torch.dtype, scale: float, wanted: torch.dtype) -> Any:
    if (given, scale) == (wanted, 1):
        return data
    # numpy copies without the interpreter's lock.
    tensor = torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(given)
    if scale != 1:  # In place, torch also multiplies in float32 and rounds once.
        tensor = (tensor if given == wanted else tensor.float()).mul_(scale)
    return tensor.to(wanted).view(torch.uint8).numpy()


def sample_base(files: list[Path]) -> dict[str, FrozenTensor]:
    found = {}
    for path in (each for each in files if each.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_tensor(name)  # It is mapped, so only the sample is read.
                spec = TensorSpec(name, _DTYPE_CODES.get(tensor.dtype, ""), tuple(tensor.shape))
                if (wanted := frozen.elements(spec)) is not None:
                    found[frozen.plain_name(name)] = _frozen(spec, tensor.view(-1)[wanted])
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
    def __init__(self, llm: AsyncLLM, record: ModelRecord, fetch: Fetch, tuned: bool) -> None:
        self._llm = llm
        self._record = record
        self._fetch = fetch
        self._tuned = tuned
        self._ids = itertools.count(1)
        self._stage = asyncio.Lock()
        self._stage_folder = tempfile.TemporaryDirectory(prefix="rollserve-adapter-")

    async def prepare(self) -> None:
        if self._tuned and self._record.modules:
            size = adapters.max_adapter_bytes(self._record, self._dtype.itemsize)
            await self._llm.collective_rpc("rollserve_reserve_stage", args=(size,))

    async def load(self, version: VersionId) -> LoRARequest:
        return await self._load(str(version), *await self._fetch(version))

    async def unload(self, adapter: LoRARequest) -> None:
        await self._llm.remove_lora(adapter.lora_int_id)

    @asynccontextmanager
    async def probe(self, weights: bytes) -> AsyncIterator[LoRARequest]:
        adapter = await self._load("probe", PROBE_CONFIG, [weights])
        yield adapter
        await self.unload(adapter)

    async def _load(self, name: str, config: dict[str, Any], parts: list[Any]) -> LoRARequest:
        async with self._stage:
            # Stock vLLM may keep the file mapped, so there each adapter needs one of its own.
            with (
                nullcontext(self._stage_folder.name)
                if self._tuned
                else tempfile.TemporaryDirectory() as folder
            ):
                await asyncio.to_thread(
                    write_plain_adapter, Path(folder), config, parts, self._record, self._dtype
                )
                # The prefix cache is keyed by the name, which never means other weights. vLLM
                # would reread the folder only after evicting the adapter, which it never has to.
                adapter = LoRARequest(name, next(self._ids), folder)
                await (self._load_staged(adapter) if self._tuned else self._llm.add_lora(adapter))
        return adapter

    @property
    def _dtype(self) -> torch.dtype:
        return self._llm.vllm_config.lora_config.lora_dtype

    async def _load_staged(self, adapter: LoRARequest) -> None:
        call = self._llm.collective_rpc
        await call("rollserve_stage", args=(adapter.lora_int_id, adapter.lora_path))
        # One call commits on all ranks, so they must all be ready first.
        while not all(await call("rollserve_staged")):  # noqa: ASYNC110
            await asyncio.sleep(_STAGE_POLL_SECONDS)
        if failure := next(filter(None, await call("rollserve_commit")), None):
            await self.unload(adapter)
            raise RollserveError(f"the engine could not load {adapter.lora_name}: {failure}")
