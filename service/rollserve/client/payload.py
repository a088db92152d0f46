"""What a push sends: a config, and a stream of safetensors bytes. No torch is imported."""

import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from rollserve.core import limits
from rollserve.errors import BadRequestError
from rollserve.weights.tensors import (
    ALL_DTYPE_NAMES,
    DTYPE_NAMES,
    ITEM_BYTES,
    TensorSpec,
    encode_header,
    read_layout,
)

Pieces = Callable[[], Iterable[Any]]
Tensors = list[tuple[TensorSpec, Pieces]]


@dataclass(frozen=True)
class Payload:
    config: dict[str, Any]
    size: int
    pieces: Pieces

    @classmethod
    def of(cls, config: dict[str, Any], tensors: Tensors) -> Self:
        header = encode_header(spec for spec, _ in tensors)

        def pieces() -> Iterator[Any]:
            yield header
            for _, own in tensors:
                yield from own()

        return cls(config, len(header) + sum(spec.size for spec, _ in tensors), pieces)

    def parts(self, part_size: int) -> Iterator[bytes]:
        """Holds one part and one tensor at a time."""
        pending: list[memoryview] = []
        room = part_size
        for buffer in self.pieces():
            piece = memoryview(buffer)
            while len(piece) >= room:
                yield b"".join([*pending, piece[:room]])
                piece, pending, room = piece[room:], [], part_size
            pending.append(piece)
            room -= len(piece)
        if room < part_size:
            yield b"".join(pending)


def in_memory(tensors: Mapping[str, Any]) -> Tensors:
    return [(_spec(name, each), partial(_raw_bytes, each)) for name, each in tensors.items()]


def in_file(path: Path) -> Tensors:
    with path.open("rb") as file:
        try:
            layout = read_layout(file)
        except BadRequestError as error:
            raise BadRequestError(f"{path}: {error}") from None
    return [
        (spec, partial(_read_file, path, layout.offsets[name], spec.size))
        for name, spec in layout.specs.items()
    ]


def values_in_file(spec: TensorSpec, pieces: Pieces, wanted: slice) -> list[float]:
    data, width = b"".join(pieces()), ITEM_BYTES[spec.dtype]
    # A bfloat16 is the upper half of a float32.
    padding, form = (
        bytes(2 * (spec.dtype == "BF16")),
        {"F64": "<d", "F16": "<e"}.get(spec.dtype, "<f"),
    )
    starts = range(0, len(data), width)[wanted]
    return [struct.unpack(form, padding + data[at : at + width])[0] for at in starts]


def spec_of(name: str, tensor: Any) -> TensorSpec | None:
    """None for what cannot be read here: it is sharded, quantized, or has no values."""
    try:
        return _spec(name, tensor)
    except BadRequestError:
        return None


def _read_file(path: Path, start: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, size, limits.PART_BYTES):
            yield file.read(min(limits.PART_BYTES, size - done))


def _spec(name: str, tensor: Any) -> TensorSpec:
    if hasattr(tensor, "full_tensor"):
        # Gathering it here would hang unless every rank happened to push.
        raise BadRequestError(f"{name} is sharded: call full_tensor() on every rank, then push")
    if getattr(tensor, "is_meta", False):
        raise BadRequestError(f"{name} is on the meta device and has no values")
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in ALL_DTYPE_NAMES:
        raise BadRequestError(f"{name} is of type {dtype}; use {', '.join(DTYPE_NAMES)}")
    return TensorSpec(name, ALL_DTYPE_NAMES[dtype], tuple(tensor.shape))


def _raw_bytes(tensor: Any) -> list[Any]:
    if not hasattr(tensor, "detach"):
        return [tensor.tobytes()]
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    # A single element counts as contiguous whatever its stride.
    return [flat.as_strided(flat.shape, [1]).view(sys.modules["torch"].uint8).numpy()]
