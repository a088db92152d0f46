"""Checks an adapter against the model, so that it is applied whole or refused."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rollserve.core import limits
from rollserve.core.model import ModelRecord
from rollserve.errors import BadRequestError, quote
from rollserve.weights import experts
from rollserve.weights.lora_config import read_config
from rollserve.weights.lora_keys import read_key
from rollserve.weights.tensors import ITEM_BYTES, TensorFile, TensorSpec, encode_header
from rollserve.weights.values import check_is_float


@dataclass(frozen=True)
class Layer:
    """One module's update: `scale * b @ a`, where a and b name tensors."""

    module: str
    a: str
    b: str
    scale: float
    place: experts.Place | None = None


def max_adapter_bytes(record: ModelRecord, item_bytes: int = ITEM_BYTES["F64"]) -> int:
    layers = {module.target: module for module in record.modules.values()}.values()
    width = sum((each.in_features + each.out_features) * (1 + bool(each.twin)) for each in layers)
    width += sum(
        3 * each.count * (each.hidden + each.intermediate) for each in record.experts.values()
    )
    return limits.HEADER_BYTES + width * record.card.max_lora_rank * item_bytes


def plan(config: dict[str, Any], weights: TensorFile, record: ModelRecord) -> list[Layer]:
    """Accounts for every tensor: which module it changes, and by what scale."""
    lora = read_config(config)
    record.card.check_takes_adapters()
    pairs = _pair(weights, record)
    places = {
        module: experts.locate(module, *pair, record.experts, config)
        for module, pair in pairs.items()
        if experts.is_for_experts(module)
    }
    _check_apart(places)
    names = [places[each].name if each in places else lora.name_of(each) for each in pairs]
    layers, found = [], lora.ranks_and_scales(names)
    for (module, (a, b)), name in zip(pairs.items(), names, strict=True):
        (rank, scale), place = found[name], places.get(module)
        if place is None:
            own = record.modules[module]
            _check_shapes(a, b, rank, 1, own.in_features, own.out_features)
        else:
            sizes = experts.sizes(known := record.experts[place.layer], place.part)
            count = known.count if place.expert is None else 1
            _check_shapes(a, b, rank, count, *sizes[:: -1 if place.swapped else 1])
        if rank > record.card.max_lora_rank:
            raise BadRequestError(
                f"{quote(a.name)} has rank {rank}, above this service's max_lora_rank of "
                f"{record.card.max_lora_rank}"
            )
        layers.append(Layer(module, a.name, b.name, scale, place))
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


def _pair(weights: TensorFile, record: ModelRecord) -> dict[str, tuple[TensorSpec, TensorSpec]]:
    found: dict[str, dict[str, TensorSpec]] = defaultdict(dict)
    first_keys: dict[tuple[str, str], str] = {}
    adapters: set[str | None] = set()
    for key, spec in weights.specs.items():
        check_is_float(spec)
        module, _, matrix, adapter = read_key(key)
        if module.startswith(record.unused):
            continue
        if module.startswith(tuple(record.tower)) and module not in record.modules:
            raise BadRequestError(
                f"vLLM cannot adapt the tower's {quote(module)}; with max_images 0 it is ignored"
            )
        if module in record.refused:
            raise BadRequestError(f"{quote(module)} cannot be adapted: {record.refused[module]}")
        if module not in record.modules and not experts.is_for_experts(module):
            raise BadRequestError(
                f"{quote(key)} is for {quote(module)}, which is not among the modules that this "
                f"model can adapt, such as {min(record.modules, default='')!r}"
            )
        adapters.add(adapter)
        if len(adapters) > 1:
            raise BadRequestError(f"{quote(key)} belongs to a second adapter; push one at a time")
        target = record.modules[module].target if module in record.modules else module
        first = first_keys.setdefault((target, matrix), key)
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


def _check_apart(places: dict[str, experts.Place]) -> None:
    forms: dict[int, bool] = {}
    owners: dict[tuple[int, str, int | None], str] = {}
    for module, place in places.items():
        fused, key = place.expert is None, (place.layer, place.part, place.expert)
        if (
            forms.setdefault(place.layer, fused) != fused
            or owners.setdefault(key, module) != module
        ):
            raise BadRequestError(f"{quote(module)} is for experts that another tensor is for")


def _check_shapes(
    a: TensorSpec, b: TensorSpec, rank: int, count: int, inputs: int, outputs: int
) -> None:
    for spec, expected in ((a, (count * rank, inputs)), (b, (outputs, count * rank))):
        if spec.shape != expected:
            raise BadRequestError(
                f"{quote(spec.name)} has the shape {list(spec.shape)}, but this model and the "
                f"config's rank of {rank} need {list(expected)}"
            )
