"""Adapters on a mixture's experts, in each form that PEFT saves.

Fused, one A and one B hold all experts: expert e has rows `e * r` to `(e + 1) * r` of A, and every
E-th column of B from e on. Before PEFT 0.19, they were made for the transposed weight, unless
transformers keeps that transposed. With transformers 4, each expert's layers are modules.
"""

import re
from dataclasses import dataclass
from typing import Any

from rollserve.core.model import OWN_LAYERS, Experts
from rollserve.errors import BadRequestError, quote
from rollserve.weights.tensors import TensorSpec

_MODULE = re.compile(
    r"(?P<owner>(?:.*\.)?layers\.(?P<layer>[0-9]{1,4})\.(?:\w+\.)?experts)"
    r"(?:(?:\.base_layer)?|\.(?P<expert>[0-9]{1,5})\.(?P<part>\w+))"
)
_PARTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_PARTS |= {"w1": "gate", "w3": "up", "w2": "down"}
_SWAP_ENDED = (0, 19)


@dataclass(frozen=True)
class Place:
    """What one A and B are for."""

    layer: int
    part: str
    """`gate`, `up`, `gate_up` or `down`."""
    expert: int | None
    """None for all."""
    swapped: bool
    name: str
    """What a config's patterns know it as."""


def parts_of(experts: Experts) -> tuple[str, ...]:
    """The engine's, in its order."""
    return ("gate_up", "down") if experts.joined else ("gate", "down", "up")


def part_name(layer: int, part: str) -> str:
    return f"{OWN_LAYERS}{part}_{layer}"


def sizes(experts: Experts, part: str) -> tuple[int, int]:
    """Of an expert's input and output."""
    if part == "down":
        return experts.intermediate, experts.hidden
    return experts.hidden, experts.intermediate * (1 + (part == "gate_up"))


def is_for_experts(module: str) -> bool:
    return bool(_MODULE.fullmatch(module))


def layer_of(module: str) -> int | None:
    return int(found["layer"]) if (found := _MODULE.fullmatch(module)) else None


def locate(
    module: str, a: TensorSpec, b: TensorSpec, known: dict[int, Experts], config: dict[str, Any]
) -> Place:
    found = _MODULE.fullmatch(module)
    assert found is not None
    if (experts := known.get(layer := int(found["layer"]))) is None:
        cure = "" if known else "; start the service with expert_adapters"
        raise BadRequestError(f"{quote(module)} is for experts that cannot be adapted{cure}")
    if found["expert"] is not None:
        expert, part = int(found["expert"]), _PARTS.get(found["part"])
        if expert >= experts.count or part not in parts_of(experts):
            raise BadRequestError(f"this model's experts have no {quote(module)}")
        return Place(layer, str(part), expert, False, module)
    given = (*a.shape[1:], *b.shape[:1])
    fits = [
        Place(layer, part, None, swapped, f"{found['owner']}.{part}_proj")
        for part in ("gate_up", "down")
        for swapped in (False, True)[: 2 - experts.transposed]
        if sizes(experts, part)[:: -1 if swapped else 1] == given
    ]
    release = tuple(map(int, re.findall("[0-9]{1,4}", str(config.get("peft_version")))[:2]))
    if len(fits) > 1 and release:
        fits = [each for each in fits if each.swapped == (release < _SWAP_ENDED)]
    if len(fits) != 1:
        problem = (
            "fit either layout, and the config has no peft_version" if fits else "fit no expert"
        )
        raise BadRequestError(f"the shapes of {quote(a.name)} and its B {problem}")
    return fits[0]
