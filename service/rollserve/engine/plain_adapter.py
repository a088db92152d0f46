"""Writes an adapter with plain keys, in the engine's dtype, and with its scales folded in.

No option is left for vLLM to overlook, and both ways of loading get the same numbers.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollserve.core.model import OWN_LAYERS, Experts, ModelRecord
from rollserve.weights import adapters, experts
from rollserve.weights.adapters import Layer
from rollserve.weights.tensors import ALL_DTYPE_NAMES, TensorFile, TensorSpec, encode_header

WEIGHTS_FILE = "adapter_model.safetensors"
TORCH_DTYPES = {code: getattr(torch, name) for name, code in ALL_DTYPE_NAMES.items()}
DTYPE_CODES = {dtype: code for code, dtype in TORCH_DTYPES.items()}

_WRITERS = 4

_Matrix = tuple[str, str, tuple[int, ...], Callable[[], Any]]
"""The engine's module, A or B, the shape, and what gives the bytes."""


def write_plain_adapter(
    folder: Path, config: dict[str, Any], parts: list[Any], record: ModelRecord, dtype: torch.dtype
) -> None:
    weights = TensorFile(parts)
    layers = adapters.plan(config, weights, record)
    matrices = [*_linear(layers, weights, record, dtype), *_experts(layers, weights, record, dtype)]
    specs = [
        TensorSpec(f"base_model.model.{module}.lora_{matrix}.weight", DTYPE_CODES[dtype], shape)
        for module, matrix, shape, _ in matrices
    ]
    header = encode_header(specs)
    *offsets, size = itertools.accumulate((spec.size for spec in specs), initial=len(header))
    jobs = list(zip(offsets, matrices, strict=True))

    def write(share: int) -> None:
        with (folder / WEIGHTS_FILE).open("r+b") as file:
            for offset, (*_, read) in jobs[share::_WRITERS]:
                file.seek(offset)
                file.write(read())

    # Writing over the last adapter spares the kernel finding new pages.
    (folder / WEIGHTS_FILE).touch()
    with (folder / WEIGHTS_FILE).open("r+b") as file:
        file.write(header)
        file.truncate(size)
    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, range(_WRITERS)))
    rank = max(shape[-1] for _, matrix, shape, _ in matrices if matrix == "B")
    plain = {"r": rank, "lora_alpha": rank, "target_modules": []}
    (folder / "adapter_config.json").write_text(json.dumps(plain))


def _linear(
    layers: list[Layer], weights: TensorFile, record: ModelRecord, dtype: torch.dtype
) -> Iterator[_Matrix]:
    def read(name: str, scale: float, head: int | None) -> Any:
        if head is not None:
            rows = _tensor(weights, name, scale, dtype).unflatten(0, (-1, head // 2, 2))
            return _bytes(rows.transpose(1, 2).contiguous())
        if (TORCH_DTYPES[weights.specs[name].dtype], scale) == (dtype, 1):
            return weights.read(name)
        return _bytes(_tensor(weights, name, scale, dtype))

    keys = record.first_names()
    for layer in (each for each in layers if each.place is None):
        module = record.modules[layer.module]
        key = module.target if module.target.startswith(OWN_LAYERS) else keys[module.target]
        for each in filter(None, (key, module.twin)):
            yield each, "A", weights.specs[layer.a].shape, partial(read, layer.a, 1, None)
            b = partial(read, layer.b, layer.scale, module.paired_head_size)
            yield each, "B", weights.specs[layer.b].shape, b


def _experts(
    layers: list[Layer], weights: TensorFile, record: ModelRecord, dtype: torch.dtype
) -> Iterator[_Matrix]:
    """Each part's A is [experts, rank, inputs] and its B [experts, outputs, rank]."""
    by_number = defaultdict(list)
    for layer in layers:
        if layer.place is not None:
            by_number[layer.place.layer].append(layer)
    for number, found in by_number.items():
        known = record.experts[number]
        for part in experts.parts_of(known):
            own = [
                each
                for each in found
                if each.place and part in (each.place.part, *each.place.part.split("_"))
            ]
            rank = max((_rank(each, weights, known) for each in own), default=1)
            inputs, outputs = experts.sizes(known, part)
            shapes = {"A": (known.count, rank, inputs), "B": (known.count, outputs, rank)}
            for matrix, shape in shapes.items():
                read = partial(_stacked, own, part, matrix, shape, weights, dtype)
                yield experts.part_name(number, part), matrix, shape, read


def _rank(layer: Layer, weights: TensorFile, known: Experts) -> int:
    fused = layer.place is not None and layer.place.expert is None
    return weights.specs[layer.a].shape[0] // (known.count if fused else 1)


def _stacked(
    layers: list[Layer],
    part: str,
    matrix: str,
    shape: tuple[int, ...],
    weights: TensorFile,
    dtype: torch.dtype,
) -> Any:
    """An expert or a part that the adapter leaves alone gets zeros."""
    stack = torch.zeros(shape, dtype=dtype)
    for layer in layers:
        place = layer.place
        assert place is not None
        count = shape[0] if place.expert is None else 1
        if (matrix == "A") != place.swapped:
            given = _tensor(weights, layer.a, 1, dtype).unflatten(0, (count, -1))
        else:
            given = _tensor(weights, layer.b, layer.scale, dtype).unflatten(1, (-1, count))
            given = given.permute(2, 0, 1)
        given = given.mT if place.swapped else given
        if matrix == "B" and place.part != part:
            given = given.chunk(2, 1)[part == "up"]
        stack[place.expert or 0 :][:count, : given.shape[1], : given.shape[2]] = given
    return _bytes(stack)


def _tensor(weights: TensorFile, name: str, scale: float, wanted: torch.dtype) -> torch.Tensor:
    given = TORCH_DTYPES[(spec := weights.specs[name]).dtype]
    # numpy copies without the interpreter's lock.
    tensor = torch.from_numpy(np.frombuffer(weights.read(name), np.uint8).copy()).view(given)
    if scale != 1:  # In place, torch also multiplies in float32 and rounds once.
        tensor = (tensor if given == wanted else tensor.float()).mul_(scale)
    return tensor.to(wanted).view(spec.shape)


def _bytes(tensor: torch.Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
