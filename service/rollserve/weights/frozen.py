"""Tells whether the weights that a trainer holds beside its adapter are still the base model's.

The SDK sends a sample of each, inside the config. Training moves every element of a tensor, except
in an embedding, where it moves every element of some rows. Most samples are a checksum. That of an
adapted layer is a few values, since merging and unmerging leaves it changed by rounding.
"""

import math
import re
import zlib
from array import array
from collections.abc import Collection
from typing import Any

from rollserve.core.model import FrozenTensor, ModelRecord
from rollserve.errors import BadRequestError, quote
from rollserve.weights.tensors import ITEM_BYTES, TensorSpec, unwrapped

CONFIG_KEY = "rollserve_frozen"
QUANTIZED = "quantized"
"""In place of a sample."""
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


def check(config: dict[str, Any], record: ModelRecord, base_names: Collection[str]) -> None:
    """Without a sample that can be compared, the name in the config must be the base's."""
    if (samples := config.get(CONFIG_KEY, {})) is False:
        return
    if not isinstance(samples, dict):
        raise BadRequestError(f"{CONFIG_KEY} must be an object, or false")
    base, compared = record.card.identity.name, [name for name in samples if name in record.frozen]
    for name in (each for each in compared if samples[each] == QUANTIZED):
        raise _refusal(f"the trainer holds {quote(name)} quantized, and {base} does not")
    for name in (each for each in compared if not _matches(samples[each], record.frozen[each])):
        raise _refusal(
            f"the trainer's {quote(name)} is not that of {base}: it was trained, merged into or "
            "resized, or the base is another model"
        )
    named = config.get("base_model_name_or_path")
    if named and not compared and not any(_same_model(str(named), each) for each in base_names):
        raise _refusal(f"the adapter is for {quote(named)}, and the base is {base}")


def _refusal(cause: str) -> BadRequestError:
    return BadRequestError(
        f"{cause}. The service's logprobs would not be the trainer's. If that is meant, push with "
        f'check_base=False, or put "{CONFIG_KEY}": false in the config.'
    )


def _same_model(one: str, other: str) -> bool:
    """A model has one name on the hub, in a folder and in the hub's cache."""
    ours, theirs = (re.split("/|--", each.lower().rstrip("/")) for each in (one, other))
    return ours[-1] in theirs or theirs[-1] in ours


def _matches(given: Any, known: FrozenTensor) -> bool:
    try:
        return math.dist(given, known.values) <= _ROUNDING * math.hypot(*known.values)
    except (OverflowError, TypeError, ValueError):
        return given in known.checksums
