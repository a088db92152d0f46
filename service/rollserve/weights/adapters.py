"""Checks an adapter against the model, so that it is applied whole or refused."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollserve.core import limits
from rollserve.core.model import ModelRecord, Module
from rollserve.errors import BadRequestError, quote
from rollserve.weights.lora_config import read_config
from rollserve.weights.lora_keys import read_key
from rollserve.weights.tensors import ITEM_BYTES, TensorFile, TensorSpec, encode_header
from rollserve.weights.values import check_is_float, check_magnitude


@dataclass(frozen=True)
class Layer:
    """One module's update: `scale * b @ a`, where a and b name tensors."""

    module: str
    a: str
    b: str
    scale: float


def max_adapter_bytes(record: ModelRecord, item_bytes: int = ITEM_BYTES["F64"]) -> int:
    layers = {module.target: module for module in record.modules.values()}.values()
    width = sum((each.in_features + each.out_features) * (1 + bool(each.twin)) for each in layers)
    return limits.HEADER_BYTES + width * record.card.max_lora_rank * item_bytes


def plan(config: dict[str, Any], weights: TensorFile, record: ModelRecord) -> list[Layer]:
    """Accounts for every tensor: which module it changes, and by what scale."""
    lora = read_config(config)
    record.card.check_takes_adapters()
    pairs = _pair(weights, record)
    layers = []
    for module, (rank, scale) in lora.ranks_and_scales(list(pairs)).items():
        a, b = pairs[module]
        _check_shapes(a, b, rank, record.modules[module])
        if rank > record.card.max_lora_rank:
            raise BadRequestError(
                f"{quote(a.name)} has rank {rank}, above this service's max_lora_rank of "
                f"{record.card.max_lora_rank}"
            )
        layers.append(Layer(module, a.name, b.name, scale))
    return layers


def neutral(record: ModelRecord) -> tuple[dict[str, Any], bytes]:
    """The config and weights of an adapter that changes nothing."""
    record.card.check_takes_adapters()
    name, module = next(iter(record.modules.items()))
    shapes = {"A": (1, module.in_features), "B": (module.out_features, 1)}
    specs = [
        TensorSpec(f"base_model.model.{name}.lora_{matrix}.weight", "F32", shape)
        for matrix, shape in shapes.items()
    ]
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [name]}
    return config, encode_header(specs) + bytes(sum(spec.size for spec in specs))


def check_values(layers: list[Layer], weights: TensorFile) -> None:
    for layer in layers:
        for name, scale in ((layer.a, 1.0), (layer.b, abs(layer.scale))):
            check_magnitude(weights.specs[name], weights.read(name), scale)


def _pair(weights: TensorFile, record: ModelRecord) -> dict[str, tuple[TensorSpec, TensorSpec]]:
    found: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    first_keys: dict[tuple[str, str], str] = {}
    adapters: set[str | None] = set()
    for key, spec in weights.specs.items():
        check_is_float(spec)
        module, _, matrix, adapter = read_key(key)
        if module.startswith(tuple(record.unused)):
            continue
        if module in record.refused:
            raise BadRequestError(f"{quote(module)} cannot be adapted: {record.refused[module]}")
        if module not in record.modules:
            raise BadRequestError(
                f"{quote(key)} is for {quote(module)}, which is not among the modules that this "
                f"model can adapt, such as {min(record.modules, default='')!r}"
            )
        adapters.add(adapter)
        if len(adapters) > 1:
            raise BadRequestError(f"{quote(key)} belongs to a second adapter; push one at a time")
        first = first_keys.setdefault((record.modules[module].target, matrix), key)
        if first != key:
            raise BadRequestError(f"{quote(key)} and {quote(first)} are the same matrix")
        found[module][matrix] = spec
    if not found:
        raise BadRequestError("the adapter has no tensors for the layers that text goes through")
    for matrices in found.values():
        if len(matrices) == 1:
            ((present, spec),) = matrices.items()
            missing = ("_B" if present == "A" else "_A").join(spec.name.rsplit(f"_{present}", 1))
            raise BadRequestError(f"{quote(missing)} is missing beside {quote(spec.name)}")
    return {module: (matrices["A"], matrices["B"]) for module, matrices in found.items()}


def _check_shapes(a: TensorSpec, b: TensorSpec, rank: int, module: Module) -> None:
    for spec, expected in ((a, (rank, module.in_features)), (b, (module.out_features, rank))):
        if spec.shape != expected:
            raise BadRequestError(
                f"{quote(spec.name)} has the shape {list(spec.shape)}, but this model and the "
                f"config's rank of {rank} need {list(expected)}"
            )
