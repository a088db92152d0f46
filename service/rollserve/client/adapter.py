"""An adapter as a trainer holds it, read as a stream of safetensors bytes. No torch is imported."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rollserve.core import limits
from rollserve.core.schema import parse_json
from rollserve.core.tensors import DTYPE_NAMES, TensorSpec, encode_header
from rollserve.errors import BadRequestError


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    size: int
    pieces: Callable[[], Iterable[Any]]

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


def open_adapter(source: Any, config: Any) -> Adapter:
    if isinstance(source, str | os.PathLike):
        return _from_folder(Path(source).expanduser(), config)
    if not isinstance(source, Mapping):
        source, own_config = _read_model(source)
        return _from_tensors(source, config or own_config)
    if config is None:
        raise BadRequestError("a state dict needs its LoraConfig: pass config=")
    if any(".base_layer." in name for name in source):
        # A whole PEFT model's state dict, with the frozen weights beside the adapter's.
        source = {name: tensor for name, tensor in source.items() if ".lora_" in name}
    return _from_tensors(source, config)


def _from_folder(folder: Path, config: Any) -> Adapter:
    weights = folder / "adapter_model.safetensors"
    try:
        size = weights.stat().st_size
        if config is None:
            path = folder / "adapter_config.json"
            config = parse_json(path.read_bytes(), str(path))
    except OSError as error:
        raise BadRequestError(
            f"cannot read {error.filename}: {error.strerror}. "
            "An adapter's folder is what PEFT's save_pretrained writes, with safetensors."
        ) from None

    def pieces() -> Iterator[bytes]:
        with weights.open("rb") as file:
            yield from iter(partial(file.read, limits.PART_BYTES), b"")

    return Adapter(_plain_config(config), size, pieces)


def _read_model(model: Any) -> tuple[dict[str, Any], Any]:
    while not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module
    if not hasattr(model, "peft_config"):
        raise BadRequestError(
            f"cannot push a {type(model).__name__}: give a PEFT model, an adapter's folder, or a "
            "state dict with its config"
        )
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise BadRequestError(f"the model has {len(active)} active adapters; activate just one")
    state = model.state_dict()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name in state and ".lora_" not in name:
            raise BadRequestError(
                f"{name} is trainable but is no LoRA matrix, so it cannot be served"
            )
    tensors = {
        name: tensor
        for name, tensor in state.items()
        if active[0] in name.partition(".lora_")[2].split(".")[1:2]
    }
    return tensors, model.peft_config[active[0]]


def _from_tensors(tensors: Mapping[str, Any], config: Any) -> Adapter:
    specs = [_spec(name, tensor) for name, tensor in tensors.items()]
    header = encode_header(specs)
    size = len(header) + sum(spec.size for spec in specs)
    return Adapter(
        _plain_config(config), size, lambda: chain([header], map(_raw_bytes, tensors.values()))
    )


def _spec(name: str, tensor: Any) -> TensorSpec:
    if hasattr(tensor, "full_tensor"):
        # Gathering it here would hang unless every rank happened to push.
        raise BadRequestError(f"{name} is sharded: call full_tensor() on every rank, then push")
    if getattr(tensor, "is_meta", False):
        raise BadRequestError(f"{name} is on the meta device and has no values")
    dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if dtype not in DTYPE_NAMES:
        raise BadRequestError(f"{name} is of type {dtype}; use {', '.join(DTYPE_NAMES)}")
    return TensorSpec(name, DTYPE_NAMES[dtype], tuple(tensor.shape))


def _raw_bytes(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return tensor.tobytes()
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    # A single element counts as contiguous whatever its stride.
    return flat.as_strided(flat.shape, [1]).view(sys.modules["torch"].uint8).numpy()


def _plain_config(config: Any) -> dict[str, Any]:
    plain = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(plain, Mapping):
        raise BadRequestError("an adapter's config is a LoraConfig or a JSON object")
    ordered = {
        key: sorted(value) if isinstance(value, set) else value for key, value in plain.items()
    }
    return dict(to_jsonable_python(ordered, fallback=str))
