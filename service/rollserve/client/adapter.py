"""An adapter as a trainer holds it. What is sent is what the trainer's model computes."""

import importlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from statistics import mode
from typing import Any

from pydantic_core import to_jsonable_python

from rollserve.client import base_samples
from rollserve.client.payload import Payload, Taker
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError
from rollserve.weights import frozen
from rollserve.weights.tensors import unwrapped

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def without_wrapper(model: Any) -> Any:
    while not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module
    return model


def open_adapter(source: Any, config: Any, taker: Taker | None = None) -> Payload:
    taker = taker or Taker()
    if isinstance(source, str | os.PathLike):
        try:
            return _from_folder(Path(source).expanduser(), config, taker)
        except OSError as error:
            raise BadRequestError(
                f"cannot read {error.filename}: {error.strerror}. "
                "An adapter's folder is what PEFT's save_pretrained writes."
            ) from None
    if not isinstance(source, Mapping):
        source, own_config = _read_model(source)
        return _from_tensors(source, config or own_config, taker, whole=True)
    if config is None:
        raise BadRequestError("a state dict needs its LoraConfig: pass config=")
    layers = (name for name in source if not frozen.is_embedding(name))
    return _from_tensors(source, config, taker, any(".base_layer." in name for name in layers))


def _from_folder(folder: Path, config: Any, taker: Taker) -> Payload:
    safe, pickled = (folder / name for name in ADAPTER_FILES)
    tensors = None if pickled.exists() and not safe.exists() else taker.take_file(safe)
    if config is None:
        path = folder / "adapter_config.json"
        config = parse_json(path.read_bytes(), str(path))
    if tensors is None:
        return open_adapter(_unpickled(pickled), config, taker)
    samples = base_samples.from_file(
        [each for each in tensors if frozen.is_embedding(each[0].name)]
    )
    own = [each for each in tensors if not frozen.is_embedding(each[0].name)]
    return Payload(_with_samples(config, samples, taker, whole=False), own, taker.watch)


def _unpickled(path: Path) -> Mapping[str, Any]:
    try:
        found = importlib.import_module("torch").load(path, map_location="cpu", weights_only=True)
    except ImportError:
        raise BadRequestError(f"reading {path} takes torch; save it as safetensors") from None
    except Exception:
        found = None
    if not isinstance(found, Mapping) or not all(isinstance(name, str) for name in found):
        raise BadRequestError(f"{path} is damaged, or holds more than named tensors")
    return found


def _from_tensors(tensors: Mapping[str, Any], config: Any, taker: Taker, whole: bool) -> Payload:
    """A `whole` model's state dict has all the frozen weights, and PEFT may add the embeddings."""
    own, base = dict[str, Any](), dict[str, Any]()
    for name, tensor in tensors.items():
        is_own = ".lora_" in name or not (whole or frozen.is_embedding(name))
        (own if is_own else base)[name] = tensor
    samples = base_samples.from_tensors(base, taker)
    return Payload(_with_samples(config, samples, taker, whole), taker.take(own), taker.watch)


def _read_model(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    if not hasattr(model := without_wrapper(model), "peft_config"):
        raise BadRequestError(
            f"cannot push a {type(model).__name__}: give a PEFT or transformers model, its "
            "folder, or its state dict"
        )
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise BadRequestError(f"the model has {len(active)} active adapters; activate just one")
    adapter, state, scales = active[0], model.state_dict(), {}
    for name, layer in model.named_modules():
        if hasattr(layer, "merged_adapters") and hasattr(layer, "scaling"):
            _check_applies_only(adapter, name, layer)
            if layer.merged_adapters:  # The adapter is then in the base's weight.
                state.pop(f"{name}.base_layer.weight", None)
            if adapter in layer.scaling:
                if parameter_name := getattr(layer, "parameter_name", None):
                    name = f"{name.removesuffix('.base_layer')}.{parameter_name}"
                scales[name] = layer.r[adapter], float(layer.scaling[adapter])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name in state and ".lora_" not in name:
            raise BadRequestError(
                f"{name} is trainable but is no LoRA matrix, so it cannot be served"
            )
    tensors = {
        name: tensor
        for name, tensor in state.items()
        if ".lora_" not in name or adapter in name.partition(".lora_")[2].split(".")[1:2]
    }
    return tensors, _with_scales(_plain(model.peft_config[adapter]), scales)


def _check_applies_only(adapter: str, name: str, layer: Any) -> None:
    if layer.disable_adapters:
        raise BadRequestError(f"the adapter is disabled in {name}, so the model computes its base")
    if others := {*layer.merged_adapters, *layer.active_adapters} - {adapter}:
        raise BadRequestError(f"{name} has the adapter {min(others)!r} merged or active too")
    if adapter in layer.scaling and adapter not in layer.active_adapters:
        raise BadRequestError(f"the adapter is not active in {name}")


def _with_scales(config: dict[str, Any], scales: dict[str, tuple[int, float]]) -> dict[str, Any]:
    """PEFT reads the config once. After that, each layer has a scale of its own that can be set."""
    if not scales:
        return config
    power = 0.5 if config.get("use_rslora") else 1
    alphas = {name: round(scale * rank**power, 12) for name, (rank, scale) in scales.items()}
    usual = mode(alphas.values())
    pattern = {
        re.escape(unwrapped(name).removeprefix("base_model.model.")): alpha
        for name, alpha in alphas.items()
        if alpha != usual
    }
    return config | {"lora_alpha": usual, "alpha_pattern": pattern}


def _with_samples(
    config: Any, samples: dict[str, Any], taker: Taker, whole: bool
) -> dict[str, Any]:
    plain = _plain(config)
    if not taker.checks_base:
        return plain | {frozen.CONFIG_KEY: False}
    if not whole:
        samples |= base_samples.from_checkpoint(plain.get("base_model_name_or_path"))
    return ({frozen.CONFIG_KEY: samples} if samples else {}) | plain


def _plain(config: Any) -> dict[str, Any]:
    plain = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(plain, Mapping):
        raise BadRequestError("an adapter's config is a LoraConfig or a JSON object")
    ordered = {
        key: sorted(value) if isinstance(value, set) else value for key, value in plain.items()
    }
    return dict(to_jsonable_python(ordered, fallback=str))
