"""Checks the names and shapes of a whole model's weights against the running one."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from rollserve.core import limits
from rollserve.core.model import Tensor
from rollserve.core.policies import DRAFT
from rollserve.errors import BadRequestError, quote
from rollserve.weights.frozen import plain_name
from rollserve.weights.tensors import ITEM_BYTES, TensorSpec, unwrapped
from rollserve.weights.values import check_is_float

_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
# What transformers calls parts of a checkpoint's names, in turn.
_RENAMED = {
    ".backbone.": ".",
    ".vision_tower.vision_model.": ".vision_tower.",
    ".block_sparse_moe.": ".mlp.",
    ".mlp.input_linear.weight.": ".mlp.experts.gate_up_proj.",
    ".mlp.output_linear.weight.": ".mlp.experts.down_proj.",
    ".router.layer.": ".router.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}
_HEAD = "lm_head.weight"
_BY_TOKEN = re.compile(r"(embed[^.]*|wte|lm_head)\.(weight|bias)$")
# Older checkpoints hold what a model now computes.
_COMPUTED = re.compile(r"\.(inv_freq|cos_cached|sin_cached|attn\.bias|masked_bias)$")


def describe(
    specs: Iterable[TensorSpec], vocabularies: Collection[int], tied: bool = False
) -> dict[str, Tensor]:
    """From a checkpoint's tensors. With `tied`, its output head is its embedding."""
    tensors = {
        spec.name: Tensor(
            shape=spec.shape,
            floating=spec.dtype in ITEM_BYTES,
            required=spec.dtype in ITEM_BYTES and not _COMPUTED.search(spec.name),
            padded=bool(_BY_TOKEN.search(spec.name)) and spec.shape[0] in vocabularies,
        )
        for spec in specs
    }
    by_token = [name for name, each in tensors.items() if each.padded and len(each.shape) == 2]
    heads = [name for name in by_token if name.endswith(_HEAD)]
    embeddings = [name for name in by_token if name not in heads]
    if tied and embeddings:
        tie = {"required": False, "tied_to": embeddings[0]}
        tensors |= dict.fromkeys(heads or [_HEAD], tensors[embeddings[0]].model_copy(update=tie))
    return tensors


def max_bytes(tensors: Mapping[str, Tensor]) -> int:
    counts = (
        math.prod(each.shape) + each.padded * limits.PADDING_ROWS * math.prod(each.shape[1:])
        for each in tensors.values()
    )
    return limits.HEADER_BYTES + sum(counts) * max(ITEM_BYTES.values())


class Source(NamedTuple):
    """Where in a push one of the model's tensors is."""

    spec: TensorSpec
    """Its name is that of the pushed tensor, of which it may be a part."""
    offset: int = 0
    transposed: bool = False
    """Its matrices were pushed with the last two of these dimensions swapped."""


def plan(specs: Iterable[TensorSpec], tensors: Mapping[str, Tensor]) -> dict[str, Source]:
    """Accounts for every tensor, and gives each by the model's name for it."""
    found: dict[str, Source] = {}
    plain = {_plain(name): name for name in tensors}
    for spec in specs:
        for name, source in _sources(spec, tensors, plain):
            if (first := found.setdefault(name, source)) is not source:
                raise BadRequestError(
                    f"{quote(spec.name)} and {quote(first.spec.name)} are the same tensor"
                )
            _check_fits(source.spec, tensors[name])
    with_draft = any(name.startswith(DRAFT) for name in found)
    for name, tensor in tensors.items():
        if tensor.required and name not in found and (with_draft or not name.startswith(DRAFT)):
            raise BadRequestError(f"{quote(name)} is missing; a push holds the whole model")
    return found


def _sources(
    spec: TensorSpec, tensors: Mapping[str, Tensor], plain: Mapping[str, str]
) -> Iterator[tuple[str, Source]]:
    """In memory, transformers has other names, and fuses or transposes a checkpoint's experts."""
    own = spec.name.removeprefix(DRAFT)
    name = spec.name.removesuffix(own) + unwrapped(own)
    owner, _, last = name.rpartition(".")
    if known := name if name in tensors else plain.get(_plain(name)):
        turned = spec.shape[:1] + spec.shape[:0:-1]
        if last in _FUSED and spec.shape != turned == tensors[known].shape:
            yield known, Source(replace(spec, shape=turned), transposed=True)
        else:
            yield known, Source(spec)
        return
    if (
        not (parts := _FUSED.get(last))
        or len(spec.shape) != 3
        or not spec.size
        or spec.shape[1] % len(parts)
    ):
        raise _unknown(spec.name, tensors)
    each = replace(spec, shape=(spec.shape[1] // len(parts), spec.shape[2]))
    for place in range(spec.shape[0] * len(parts)):
        expert, part = divmod(place, len(parts))
        if not (known := plain.get(_plain(f"{owner}.{expert}.{parts[part]}.weight"))):
            raise _unknown(spec.name, tensors)
        yield known, Source(each, place * each.size)


def _plain(name: str) -> str:
    name = f".{plain_name(name)}."
    for saved, in_memory in _RENAMED.items():
        name = name.replace(saved, in_memory)
    return name


def _unknown(name: str, tensors: Mapping[str, Tensor]) -> BadRequestError:
    draft = name.startswith(DRAFT)
    known = [each for each in tensors if each.startswith(DRAFT) == draft]
    if not known:
        return BadRequestError(
            f"{quote(name)} is for a draft model, and this service's speculative_config names no "
            "Eagle3 draft in safetensors"
        )
    return BadRequestError(
        f"{quote(name)} is not among the tensors of this model's checkpoint, such as {max(known)!r}"
    )


def _check_fits(spec: TensorSpec, tensor: Tensor) -> None:
    if tensor.floating:
        check_is_float(spec)
    elif spec.dtype in ITEM_BYTES:
        raise BadRequestError(f"{quote(spec.name)} holds floats, and the model's does not")
    shape = spec.shape
    if tensor.padded and shape and 0 < shape[0] - tensor.shape[0] <= limits.PADDING_ROWS:
        shape = (tensor.shape[0], *shape[1:])
    if shape != tensor.shape:
        raise BadRequestError(
            f"{quote(spec.name)} has the shape {list(spec.shape)}, but this model needs "
            f"{list(tensor.shape)}"
        )


def untied(head: str, embedding: str) -> BadRequestError:
    return BadRequestError(
        f"{quote(head)} differs from {quote(embedding)}, and this model ties them"
    )
