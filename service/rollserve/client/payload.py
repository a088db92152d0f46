"""What a push sends: a config, and a safetensors file that is read in any order. No torch."""

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from rollserve.client.watch import Watch
from rollserve.core import limits
from rollserve.errors import BadRequestError
from rollserve.weights.tensors import (
    ALL_DTYPE_NAMES,
    ALL_ITEM_BYTES,
    DTYPE_NAMES,
    TensorSpec,
    encode_header,
    read_layout,
)

Read = Callable[[int, int], Any]
"""Gives a tensor's bytes from one place up to another."""
Tensors = list[tuple[TensorSpec, Read]]

_SMALL_BYTES = 2 * limits.MIB
_turn = threading.Lock()


class Payload:
    def __init__(self, config: dict[str, Any], tensors: Tensors, watch: Watch) -> None:
        self.config = config
        self.check_unchanged = watch.check
        # The widest come first, so that no part's edge cuts an element.
        self._tensors = sorted(tensors, key=lambda each: -ALL_ITEM_BYTES[each[0].dtype])
        self.header = encode_header(spec for spec, _ in self._tensors)
        sizes = (spec.size for spec, _ in self._tensors)
        *self._starts, self.size = accumulate(sizes, initial=len(self.header))

    def read(self, start: int, size: int) -> memoryview:
        """A copy of at most `size` bytes."""
        end, pieces = min(start + size, self.size), [self.header[start : start + size]]
        for place in range(max(0, bisect_right(self._starts, start) - 1), len(self._starts)):
            (spec, read), first = self._tensors[place], self._starts[place]
            if first >= end:
                break
            if spec.size:
                pieces.append(read(max(0, start - first), min(spec.size, end - first)))
        return np.concatenate([np.frombuffer(each, np.uint8) for each in pieces]).data

    def parts(self, part_size: int = limits.PART_BYTES) -> Iterator[memoryview]:
        return (self.read(start, part_size) for start in range(0, self.size, part_size))


@dataclass
class Taker:
    """How tensors are taken from a trainer's memory."""

    dtype: str | None = None
    """The engine's, for full weights."""
    copies: bool = False
    """At once, to the host, and not as they are sent."""
    checks_base: bool = True
    """Whether an adapter goes with samples of its base."""
    sharded_on: Any = None
    """The device, once a tensor had to be gathered from all ranks."""
    watch: Watch = field(default_factory=Watch)
    """Has all that is read only as it is sent."""

    @property
    def sends(self) -> bool:
        return self.sharded_on is None or sys.modules["torch"].distributed.get_rank() == 0

    def take(self, tensors: Mapping[str, Any]) -> Tensors:
        copying, specs = Watch(), [_spec(name, tensor) for name, tensor in tensors.items()]
        for name, tensor in tensors.items():
            copied = self.copies or hasattr(tensor, "full_tensor")
            (copying if copied else self.watch).tensor(name, tensor)
        taken = [self._take(spec, tensors[spec.name]) for spec in specs]
        copying.check()
        return taken

    def take_file(self, path: Path) -> Tensors:
        self.watch.file(path)
        return in_file(path)

    def host_copy(self, name: str, tensor: Any) -> Any:
        if not hasattr(tensor, "detach"):
            return tensor.copy()
        return tensor.detach().to("cpu", self._sent_dtype(name, tensor), copy=True)

    def gather(self, shard: Any) -> Any:
        self.sharded_on = shard.device
        return shard.detach().full_tensor()

    def _take(self, spec: TensorSpec, tensor: Any) -> tuple[TensorSpec, Read]:
        name = spec.name
        if not hasattr(tensor, "detach"):
            return spec, partial(_read_tensor, tensor.copy() if self.copies else tensor, None)
        dtype = self._sent_dtype(name, tensor)
        if sharded := hasattr(tensor, "full_tensor"):
            tensor = self.gather(tensor)
        if sharded or self.copies:
            tensor = self.host_copy(name, tensor) if self.sends else None
        read = _read_tensor if spec.size > _SMALL_BYTES else _read_in_turn
        return TensorSpec(name, _code(name, dtype), spec.shape), partial(read, tensor, dtype)

    def _sent_dtype(self, name: str, tensor: Any) -> Any:
        """Rounding hides most changes of a step. vLLM may keep vectors and routers in float32."""
        routes = name.endswith(".gate.weight") or "router" in name
        wide = tensor.is_floating_point() and tensor.element_size() > 2 and tensor.ndim > 1
        if wide and not routes and self.dtype in ("bfloat16", "float16"):
            return getattr(sys.modules["torch"], self.dtype)
        return tensor.dtype


def in_file(path: Path) -> Tensors:
    with path.open("rb") as file:
        try:
            layout = read_layout(file)
        except BadRequestError as error:
            raise BadRequestError(f"{path}: {error}") from None
    return [
        (spec, partial(_read_file, path, layout.offsets[name]))
        for name, spec in layout.specs.items()
    ]


def spec_of(name: str, tensor: Any) -> TensorSpec | None:
    """None for what cannot be read here: it has another dtype, or no values."""
    try:
        return _spec(name, tensor)
    except BadRequestError:
        return None


def _read_file(path: Path, offset: int, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset + start)
        if len(data := file.read(end - start)) != end - start:
            raise BadRequestError(f"{path} was cut short while it was being read")
        return data


def _spec(name: str, tensor: Any) -> TensorSpec:
    if getattr(tensor, "is_meta", False):
        raise BadRequestError(f"{name} is on the meta device and has no values")
    code = _code(name, getattr(tensor, "dtype", type(tensor).__name__))
    return TensorSpec(name, code, tuple(tensor.shape))


def _code(name: str, dtype: Any) -> str:
    if (known := str(dtype).removeprefix("torch.")) not in ALL_DTYPE_NAMES:
        raise BadRequestError(f"{name} is of type {known}; use {', '.join(DTYPE_NAMES)}")
    return ALL_DTYPE_NAMES[known]


def _read_in_turn(*given: Any) -> Any:
    """torch lets go of the interpreter's lock at every call. For small tensors, handing that among
    threads would take several times as long as the work."""
    with _turn:
        return _read_tensor(*given)


def _read_tensor(tensor: Any, dtype: Any, start: int, end: int) -> Any:
    """Touches only the rows that it needs. A numpy array has no `dtype` given."""
    rows = tensor if tensor.ndim else tensor.reshape(1)
    width = (dtype or tensor.dtype).itemsize
    row = width * int(np.prod(rows.shape[1:]))
    flat = rows[start // row : -(-end // row)].reshape(-1)
    first = start % row
    flat = flat[first // width : -(-(first + end - start) // width)]
    if dtype is not None:
        torch, flat = sys.modules["torch"], flat.detach().to(dtype)
        if flat.is_cuda:  # Copies to memory that is not pinned take turns.
            flat = torch.empty_like(flat, device="cpu", pin_memory=True).copy_(flat)
        flat = flat.cpu().contiguous()
        # A single element counts as contiguous whatever its stride.
        flat = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()
    return np.ascontiguousarray(flat).view(np.uint8)[first % width :][: end - start]
