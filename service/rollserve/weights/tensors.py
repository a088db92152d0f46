"""The safetensors format, piece by piece.

The safetensors package wants a whole file, on disk or in one buffer. Adapters here are written
from a trainer's memory as they upload, and are read from the parts that they arrived in.
"""

import json
import math
import os
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, dropwhile
from typing import Any, BinaryIO

from rollserve.core import limits
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError, quote

ITEM_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
DTYPE_NAMES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
# A whole model may also hold tables.
ALL_DTYPE_NAMES = DTYPE_NAMES | {"int64": "I64", "int32": "I32", "uint8": "U8", "bool": "BOOL"}

ALL_ITEM_BYTES = ITEM_BYTES | {"I64": 8, "I32": 4, "U8": 1, "BOOL": 1}
LENGTH_BYTES = 8
_ALIGNMENT = 64
_WRAPPERS = {"_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod"}


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ALL_ITEM_BYTES[self.dtype]


def unwrapped(key: str) -> str:
    """Without what DDP, FSDP, checkpointing and compiling add to a tensor's name."""
    parts = (part for part in key.split(".") if part not in _WRAPPERS)
    return ".".join(dropwhile(lambda part: part == "module", parts))


def encode_header(specs: Iterable[TensorSpec]) -> bytes:
    """The start of a file whose tensors follow in this order."""
    entries, offset = {}, 0
    for spec in specs:
        span = [offset, offset + spec.size]
        entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": span}
        offset += spec.size
    header = json.dumps(entries).encode()
    header += b" " * (-(LENGTH_BYTES + len(header)) % _ALIGNMENT)
    return with_length(header)


def with_length(header: bytes) -> bytes:
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def header_size(start: Any, file_size: int) -> int:
    """From a file's first bytes, where its first tensor begins."""
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    if length > limits.HEADER_BYTES or LENGTH_BYTES + length > file_size:
        raise BadRequestError("the weights are not a safetensors file, or it is cut short")
    return LENGTH_BYTES + length


def read_layout(file: BinaryIO) -> "TensorFile":
    """An open file's specs and offsets, without its tensors."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(LENGTH_BYTES)
    return TensorFile([start + file.read(header_size(start, size) - LENGTH_BYTES)], size)


class TensorFile:
    """A safetensors file held as consecutive buffers. Its layout is checked on opening.

    Given the whole file's `size`, the buffers need only hold the header.
    """

    def __init__(self, parts: Sequence[Any], size: int | None = None) -> None:
        self.parts = [memoryview(part) for part in parts]
        self._starts = [0, *accumulate(len(part) for part in self.parts)]
        self.size = self._starts[-1] if size is None else size
        self.specs: dict[str, TensorSpec] = {}
        self.offsets: dict[str, int] = {}
        self._read_header()

    def read(self, name: str) -> memoryview:
        return self._read(self.offsets[name], self.specs[name].size)

    def _read(self, offset: int, size: int) -> memoryview:
        pieces = []
        index = bisect_right(self._starts, offset) - 1
        while size > 0:
            piece = self.parts[index][offset - self._starts[index] :][:size]
            pieces.append(piece)
            offset, size, index = offset + len(piece), size - len(piece), index + 1
        if len(pieces) == 1:
            return pieces[0]
        joined = bytearray()
        for piece in pieces:  # One `join` would hold the interpreter's lock throughout.
            joined += piece
        return memoryview(joined)

    def _read_header(self) -> None:
        position = data = header_size(self._read(0, min(self.size, LENGTH_BYTES)), self.size)
        text = bytes(self._read(LENGTH_BYTES, data - LENGTH_BYTES))
        header = parse_json(text, "the safetensors header")
        if not isinstance(header, dict):
            raise BadRequestError("the safetensors header is not a JSON object")
        header.pop("__metadata__", None)
        entries = [_parse_entry(name, entry) for name, entry in header.items()]
        for begin, end, spec in sorted(entries, key=lambda entry: entry[:2]):
            if data + begin != position or end - begin != spec.size:
                raise BadRequestError(f"the offsets of {quote(spec.name)} do not fit the file")
            self.specs[spec.name], self.offsets[spec.name] = spec, position
            position += spec.size
        if position != self.size:
            raise BadRequestError(
                f"the weights have {self.size} bytes, but their header describes {position}"
            )


def _parse_entry(name: str, entry: Any) -> tuple[int, int, TensorSpec]:
    match entry:
        case {
            "dtype": str(dtype),
            "shape": list(shape),
            "data_offsets": [int(begin), int(end)],
        } if len(shape) <= 8 and all(
            type(length) is int and 0 <= length < 2**63 for length in shape
        ):
            if dtype not in ALL_ITEM_BYTES:
                raise BadRequestError(
                    f"{quote(name)} has the dtype {quote(dtype)}; use {', '.join(DTYPE_NAMES)}"
                )
            return begin, end, TensorSpec(name, dtype, tuple(shape))
    raise BadRequestError(f"the safetensors header's entry for {quote(name)} is malformed")
