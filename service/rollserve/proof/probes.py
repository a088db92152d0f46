"""The fixed inputs of the self-check, and what transformers gave for them."""

import hashlib
import io
import math
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from rollserve.core.schema import Output
from rollserve.weights.tensors import TensorSpec, encode_header

SCORED_TOKENS = 48
FIRST_TOKENS = 64
ADAPTER_CONFIG = {"r": 1, "lora_alpha": 1, "peft_version": "0.19"}
# A stored reference serves only the probes that it was made for.
_EDITION = 1


class Subject(Output):
    """All that a reference depends on."""

    fingerprint: str
    overrides: dict[str, Any]
    dtype: str
    fp8: bool
    """The engine rounds its linear layers' weights and inputs to that."""
    fp8_cache: bool
    longest: int
    usual: int
    """The length of a probe for what grows with the context, in a model that has no special one."""
    adapters: bool
    experts: bool
    images: dict[str, Any] | None
    """The options of the image processor."""
    trust_remote_code: bool

    @property
    def key(self) -> str:
        return hashlib.sha256(f"{_EDITION} {self.model_dump_json()}".encode()).hexdigest()


class Layer(NamedTuple):
    """An adapter of rank 1 on it changes each weight by about `spread`."""

    inputs: int
    outputs: int
    experts: int
    spread: float


class Probe(Output):
    name: str
    length: int
    """Of the text, or of the picture's tokens, that it takes."""
    sees: bool = False
    layers: dict[str, Layer] = {}
    """Those with an adapter, by a trainer's names."""
    logprobs: list[float] = []
    """Of its last tokens, in float32."""
    error: float = 0.0
    """The `gap` of transformers itself, with the engine's precision."""


class Reference(Output):
    text: list[int]
    picture: list[int] = []
    probes: list[Probe]
    doubt: str | None = None
    """Why it has no probe with an image, though one was wanted."""


def gap(found: Any, wanted: Any) -> float:
    """The mean distance without the largest tenth, where a near tie may choose other experts."""
    distances = np.sort(np.abs(np.subtract(found, wanted)))
    kept = distances[: math.ceil(0.9 * len(distances))]
    return float(kept.mean()) if np.isfinite(distances).all() else math.inf


def kind_of(layer: str) -> str:
    return re.sub(r"\b[0-9]+\b", "*", layer)


def make_text(vocab: int, special: Collection[int], ends: Mapping[int, int]) -> list[int]:
    """Random ids. Those just before each of the `ends` repeat the ones that far back, which a
    trained model can predict only if its attention reaches them."""
    ordinary = np.setdiff1d(np.arange(vocab // 16, vocab // 2), list(special))
    text: list[int] = np.random.default_rng(0).choice(ordinary, max(ends)).tolist()
    for end, distance in sorted(ends.items()):
        for place in range(max(distance, end - SCORED_TOKENS // 2), end):
            text[place] = text[place - distance]
    return text


def make_picture() -> bytes:
    """A wide one, which processors that cut tiles make few of."""
    ramp = PIL.Image.linear_gradient("L")
    colours = PIL.Image.merge("RGB", [PIL.Image.radial_gradient("L"), ramp, ramp.rotate(90)])
    colours.resize((224, 56)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def factors(name: str, layer: Layer) -> tuple[Any, Any]:
    """A and B, as PEFT keeps them."""
    chance, spread = np.random.default_rng(zlib.crc32(name.encode())), math.sqrt(layer.spread)
    a = chance.normal(0, spread, (layer.experts, layer.inputs))
    return a, chance.normal(0, spread, (layer.outputs, layer.experts))


def make_adapter(layers: Mapping[str, Layer]) -> bytes:
    """A safetensors file."""
    tensors = {
        f"{name}.lora_{matrix}.weight": values
        for name, layer in layers.items()
        for matrix, values in zip("AB", factors(name, layer), strict=True)
    }
    header = encode_header(TensorSpec(name, "F64", each.shape) for name, each in tensors.items())
    return b"".join([header, *(each.tobytes() for each in tensors.values())])
