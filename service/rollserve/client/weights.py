"""Tells an adapter from a whole model, and reads the latter as a trainer holds it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollserve.client.adapter import ADAPTER_FILES, open_adapter, without_wrapper
from rollserve.client.payload import Payload, Tensors, in_file, in_memory
from rollserve.core.policies import DRAFT, FULL_WEIGHTS
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError

_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def open_weights(source: Any, config: Any, draft: Any) -> Payload:
    if config is not None or not is_whole_model(source):
        if draft is not None:
            raise BadRequestError("a draft goes with full weights, not with an adapter")
        return open_adapter(source, config)
    tensors = _read(source)
    if draft is not None:
        tensors += [(replace(spec, name=DRAFT + spec.name), own) for spec, own in _read(draft)]
    return Payload.of(FULL_WEIGHTS, tensors)


def is_whole_model(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        saved = {name for name in (*ADAPTER_FILES, _FILE, _INDEX) if os.path.exists(folder / name)}  # noqa: PTH110
        return bool(saved) and saved.isdisjoint(ADAPTER_FILES)
    if isinstance(source, Mapping):
        return not any(".lora_" in name for name in source)
    model = without_wrapper(source)
    return hasattr(model, "config") and not hasattr(model, "peft_config")


def _read(source: Any) -> Tensors:
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Mapping) and not hasattr(source, "state_dict"):
            raise BadRequestError(f"a {type(source).__name__} is no model, folder or state dict")
        return in_memory(source if isinstance(source, Mapping) else source.state_dict())
    try:
        return [each for path in _shards(Path(source).expanduser()) for each in in_file(path)]
    except OSError as error:
        raise BadRequestError(f"cannot read {error.filename}: {error.strerror}") from None


def _shards(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index."""
    if (folder / _FILE).exists() or not (folder / _INDEX).exists():
        return [folder / _FILE]
    match parse_json((folder / _INDEX).read_bytes(), str(folder / _INDEX)):
        case {"weight_map": dict(files)} if {*map(str, files.values())} <= {*os.listdir(folder)}:  # noqa: PTH208
            return [folder / name for name in sorted({*files.values()})]
    raise BadRequestError(f"{folder / _INDEX} has no weight_map, or names a file not in its folder")
