"""The names of an adapter's tensors."""

import re
from typing import NamedTuple

from rollserve.errors import BadRequestError, quote
from rollserve.weights.tensors import unwrapped

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<matrix>[AB])"
    r"(?:\.(?P<adapter>[^.]+))?(?(embedding)|\.weight)"
)


class Key(NamedTuple):
    module: str
    embedding: str | None
    matrix: str
    adapter: str | None


def read_key(key: str) -> Key:
    if (match := _KEY.fullmatch(unwrapped(key))) is None:
        raise BadRequestError(f"{quote(key)} is not the lora_A or lora_B of a layer")
    return Key(**match.groupdict())


def peft_key(key: str) -> str:
    """As PEFT saves it."""
    module, embedding, matrix, _ = read_key(key)
    ending = f"embedding_{matrix}" if embedding else f"{matrix}.weight"
    return f"base_model.model.{module}.lora_{ending}"
