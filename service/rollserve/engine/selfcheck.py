"""Proves on the running engine that new weights take effect, and that the old ones come back.

A vLLM that has changed under us tends to load weights without an error and then ignore them.
"""

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

import numpy as np

from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, GroupJob, SampleJob, Terms
from rollserve.core.model import ModelCard, ModelRecord
from rollserve.core.requests import Sampling
from rollserve.errors import StartError
from rollserve.weights.tensors import TensorSpec, encode_header

PROBE_CONFIG = {"r": 1, "lora_alpha": 1}

# Less than a block, so nothing of it is cached.
_PROMPT_TOKENS = 4
_LOGPROBS = 20
# Each layer's output moves by about this share of its input.
_STRENGTH = 0.2
# A GPU need not repeat itself exactly, so the change is held against what remains of it.
_MARGIN = 4

Generate = Callable[[str, GroupJob, SampleJob, Any], AsyncGenerator[Chunk]]


def probe_adapter(record: ModelRecord) -> bytes:
    """A safetensors file that changes every layer that an adapter can."""
    chance, tensors = np.random.default_rng(0), {}
    for name, module in {
        each.target: (name, each) for name, each in record.modules.items()
    }.values():
        inputs, outputs = module.in_features, module.out_features
        tensors[f"{name}.lora_A.weight"] = chance.normal(0, 1 / math.sqrt(inputs), (1, inputs))
        tensors[f"{name}.lora_B.weight"] = chance.normal(0, _STRENGTH, (outputs, 1))
    header = encode_header(TensorSpec(name, "F64", each.shape) for name, each in tensors.items())
    return b"".join([header, *(each.tobytes() for each in tensors.values())])


async def self_check(
    card: ModelCard, generate: Generate, probe: AbstractAsyncContextManager[Any]
) -> None:
    """`probe` holds other weights in the engine, and gives what `generate` takes to use them."""
    prompt = ModelInput.of(range(1, min(_PROMPT_TOKENS + 1, card.max_model_len)))
    sample = SampleJob(0)
    job = GroupJob(Terms(), prompt, Sampling(temperature=0, logprobs=_LOGPROBS), 1, [sample])

    async def likeliest(step: str, loaded: Any = None) -> list[float]:
        async with aclosing(generate(f"self-check-{step}", job, sample, loaded)) as chunks:
            (chunk,) = [each async for each in chunks]
        return chunk.columns.tops()[0][1]

    before = await likeliest("before")
    async with probe as loaded:
        changed = math.dist(before, await likeliest("during", loaded))
    remains = math.dist(before, await likeliest("after"))
    if changed <= _MARGIN * remains:
        raise StartError(
            f"the self-check failed: a probe's weights moved logprobs by {changed:.3g}, and "
            f"{remains:.3g} remained without them. Pushes would not take effect as they should "
            "with this model, these settings and this vLLM."
        )
