"""Tells an adapter from a whole model, and reads the latter as a trainer holds it."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollserve.client.adapter import ADAPTER_FILES, open_adapter, without_wrapper
from rollserve.client.payload import Payload, Taker, Tensors
from rollserve.core.limits import PART_BYTES
from rollserve.core.policies import DRAFT, FULL_WEIGHTS
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError
from rollserve.weights.full_weights import untied

_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_HEAD = re.compile(r"\blm_head\.(_\w+\.)?weight$")
_EMBEDDING = re.compile(r"\b(embed_tokens|embeddings?|word_embeddings|wte)\.(_\w+\.)?weight$")


def open_weights(
    source: Any, config: Any, draft: Any, taker: Taker | None = None, tied: bool = False
) -> Payload:
    taker = taker or Taker()
    if config is not None or not is_whole_model(source):
        if draft is not None:
            raise BadRequestError("a draft goes with full weights, not with an adapter")
        return open_adapter(source, config, taker)
    tensors = _read(source, taker, tied)
    if tied and taker.sends:
        tensors = _without_head(tensors)
    if draft is not None:
        own = _read(draft, taker, False)
        tensors += [(replace(spec, name=DRAFT + spec.name), read) for spec, read in own]
    return Payload(FULL_WEIGHTS, tensors, taker.watch)


def is_whole_model(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        saved = {name for name in (*ADAPTER_FILES, _FILE, _INDEX) if os.path.exists(folder / name)}  # noqa: PTH110
        return bool(saved) and saved.isdisjoint(ADAPTER_FILES)
    if isinstance(source, Mapping):
        return not any(".lora_" in name for name in source)
    model = without_wrapper(source)
    return hasattr(model, "config") and not hasattr(model, "peft_config")


def _read(source: Any, taker: Taker, tied: bool) -> Tensors:
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Mapping) and not hasattr(source, "state_dict"):
            raise BadRequestError(f"a {type(source).__name__} is no model, folder or state dict")
        state = dict(source if isinstance(source, Mapping) else source.state_dict())
        head, embedding = _ends(state) if tied else (None, None)
        if head and embedding and _place(state[head]) == _place(state[embedding]):
            del state[head]
        return taker.take(state)
    try:
        shards = _shards(Path(source).expanduser())
        return [each for path in shards for each in taker.take_file(path)]
    except OSError as error:
        raise BadRequestError(f"cannot read {error.filename}: {error.strerror}") from None


def _ends(names: Collection[str]) -> tuple[str | None, str | None]:
    """The head and the embedding."""
    found = (filter(kind.search, names) for kind in (_HEAD, _EMBEDDING))
    head, embedding = (next(each, None) for each in found)
    return head, embedding


def _place(tensor: Any) -> Any:
    """A shard's differs by rank, and all ranks must gather the same."""
    if not hasattr(tensor, "data_ptr") or hasattr(tensor, "full_tensor"):
        return object()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _without_head(tensors: Tensors) -> Tensors:
    by_name = {spec.name: (spec, read) for spec, read in tensors}
    head, embedding = _ends(by_name)
    if head is None or embedding is None:
        return tensors
    (spec, read), (other, read_other) = by_name.pop(head), by_name[embedding]
    spans = ((at, min(spec.size, at + PART_BYTES)) for at in range(0, spec.size, PART_BYTES))
    if spec.size != other.size or any(bytes(read(*at)) != bytes(read_other(*at)) for at in spans):
        raise untied(head, embedding)
    return list(by_name.values())


def _shards(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index."""
    if (folder / _FILE).exists() or not (folder / _INDEX).exists():
        return [folder / _FILE]
    match parse_json((folder / _INDEX).read_bytes(), str(folder / _INDEX)):
        case {"weight_map": dict(files)} if {*map(str, files.values())} <= {*os.listdir(folder)}:  # noqa: PTH208
            return [folder / name for name in sorted({*files.values()})]
    raise BadRequestError(f"{folder / _INDEX} has no weight_map, or names a file not in its folder")
