"""Tells whether the weights that a trainer holds beside its adapter are still the base model's.

The SDK sends a sample of each, inside the config. Training moves every element of a tensor, except
in an embedding, where it moves every element of some rows. Most samples are a checksum. That of an
adapted layer is a few values, since merging and unmerging leaves it changed by rounding.
"""

import math
import re
import zlib
from array import array
from typing import Any

from rollserve.core.model import FrozenTensor, ModelRecord
from rollserve.errors import BadRequestError, quote
from rollserve.weights.tensors import ITEM_BYTES, TensorSpec, unwrapped

CONFIG_KEY = "rollserve_frozen"
VALUES = 16

_ELEMENTS = 256
_ROUNDING = 0.03
# What PEFT and wrapper classes add, which a checkpoint may or may not have.
_ADDED = re.compile(r"\b(base_model|base_layer|language_model|text_model|model)\.")


def plain_name(key: str) -> str:
    return _ADDED.sub("", unwrapped(key))


def is_embedding(key: str) -> bool:
    return bool(re.search(r"(embed\w*|lm_head|wte)(\.base_layer)?\.weight$", key))


def elements(spec: TensorSpec) -> slice | None:
    """Which of a flattened tensor's are sampled. Experts and packed weights have other layouts."""
    count = math.prod(spec.shape)
    if (
        spec.dtype not in ITEM_BYTES
        or not count
        or "experts" in spec.name
        or spec.shape[1:] == (1,)
    ):
        return None
    if len(spec.shape) == 2 and is_embedding(spec.name):
        return slice(0, count, spec.shape[1])
    return slice(count // 2, min(count, count // 2 + _ELEMENTS))


def checksum(spec: TensorSpec, sample: list[float]) -> int:
    return zlib.crc32(array("f", sample), math.prod(spec.shape) % 2**32)


def check(samples: Any, record: ModelRecord) -> None:
    if not isinstance(samples, dict):
        raise BadRequestError(f"{CONFIG_KEY} must be an object")
    for name, given in samples.items():
        if name in record.frozen and not _matches(given, record.frozen[name]):
            raise BadRequestError(
                f"the trainer's {quote(name)} is not that of {record.card.identity.name}: it was "
                "trained, merged into or resized, or the base is another model. An adapter cannot "
                "carry that. To serve the adapter all the same, push only its own tensors."
            )


def _matches(given: Any, known: FrozenTensor) -> bool:
    try:
        return math.dist(given, known.values) <= _ROUNDING * math.hypot(*known.values)
    except (OverflowError, TypeError, ValueError):
        return given in known.checksums
