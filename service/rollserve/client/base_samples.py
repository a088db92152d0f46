"""Samples of the base that an adapter was trained on, which `weights/frozen.py` checks."""

import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollserve.client.payload import Taker, Tensors, in_file, spec_of
from rollserve.errors import BadRequestError
from rollserve.weights import frozen
from rollserve.weights.tensors import ITEM_BYTES, TensorSpec

Samples = dict[str, Any]

_MOST_FROM_CHECKPOINT = 64


def from_tensors(tensors: Mapping[str, Any], taker: Taker) -> Samples:
    """With FSDP2, all ranks gather each sample."""
    samples: Samples = {}
    for name, tensor in tensors.items():
        if _is_quantized(name, tensor):
            samples[frozen.plain_name(name.rpartition(".")[0] + ".weight")] = frozen.QUANTIZED
        elif (spec := spec_of(name, tensor)) and (wanted := frozen.elements(spec)):
            if hasattr(tensor, "full_tensor"):
                tensor, wanted = _narrowed(tensor.detach(), wanted)
                tensor = taker.gather(tensor)
            samples[frozen.plain_name(name)] = _sample(spec, tensor.reshape(-1)[wanted].tolist())
    return samples


def from_file(tensors: Tensors) -> Samples:
    samples = {}
    for spec, read in tensors:
        if wanted := frozen.elements(spec):
            width = ITEM_BYTES[spec.dtype]
            data = read(wanted.start * width, wanted.stop * width)
            padding = bytes(2 * (spec.dtype == "BF16"))  # That is the upper half of a float32.
            form = {"F64": "<d", "F16": "<e"}.get(spec.dtype, "<f")
            starts = range(0, len(data), width)[:: wanted.step]
            values = [struct.unpack(form, padding + data[at : at + width])[0] for at in starts]
            samples[frozen.plain_name(spec.name)] = _sample(spec, values)
    return samples


def from_checkpoint(named: Any) -> Samples:
    """From the first file of the base that a config names, if that is a folder here."""
    if not (named and isinstance(named, str)):
        return {}
    with suppress(BadRequestError, OSError, ValueError):
        first = in_file(min(Path(named).glob("model*.safetensors")))
        layers = [each for each in first if not frozen.is_embedding(each[0].name)]
        return from_file(layers[:: len(layers) // _MOST_FROM_CHECKPOINT + 1])
    return {}


def _is_quantized(name: str, tensor: Any) -> bool:
    """bitsandbytes may also pack four bits into one column of floats."""
    if not name.endswith(".weight") or getattr(tensor, "ndim", 0) != 2:
        return name.endswith((".qweight", ".weight_packed"))
    return 1 in (tensor.dtype.itemsize, tensor.shape[1])


def _narrowed(matrix: Any, wanted: slice) -> tuple[Any, slice]:
    """FSDP2 shards rows, so a few columns are cheap to gather. Also gives the sample's place."""
    if matrix.ndim != 2:
        return matrix, wanted
    if wanted.step:
        return matrix[:, :1], slice(None)
    (row, column), count = divmod(wanted.start, matrix.shape[1]), wanted.stop - wanted.start
    if column + count > matrix.shape[1]:
        return matrix, wanted
    return matrix[:, column : column + count], slice(row * count, (row + 1) * count)


def _sample(spec: TensorSpec, values: list[float]) -> int | list[float]:
    rounded = ".base_layer.weight" in spec.name and abs(sum(values)) < float("inf")
    return values[: frozen.VALUES] if rounded else frozen.checksum(spec, values)
