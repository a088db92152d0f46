"""An adapter as a trainer holds it."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rollserve.client.payload import Payload, in_memory, read_file
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError

ADAPTER_FILE = "adapter_model.safetensors"


def without_wrapper(model: Any) -> Any:
    while not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module
    return model


def open_adapter(source: Any, config: Any) -> Payload:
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


def _from_folder(folder: Path, config: Any) -> Payload:
    weights = folder / ADAPTER_FILE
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

    return Payload(_plain_config(config), size, partial(read_file, weights, 0, size))


def _read_model(model: Any) -> tuple[dict[str, Any], Any]:
    if not hasattr(model := without_wrapper(model), "peft_config"):
        raise BadRequestError(
            f"cannot push a {type(model).__name__}: give a PEFT or transformers model, its "
            "folder, or its state dict"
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


def _from_tensors(tensors: Mapping[str, Any], config: Any) -> Payload:
    return Payload.of(_plain_config(config), in_memory(tensors))


def _plain_config(config: Any) -> dict[str, Any]:
    plain = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(plain, Mapping):
        raise BadRequestError("an adapter's config is a LoraConfig or a JSON object")
    ordered = {
        key: sorted(value) if isinstance(value, set) else value for key, value in plain.items()
    }
    return dict(to_jsonable_python(ordered, fallback=str))
