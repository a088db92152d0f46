"""Proves on the running engine that new weights take effect, and that the old ones come back.

vLLM tends to load weights without an error and then ignore them: all of them if it has changed
under us, or one kind of layer in a family whose code goes around it.
"""

import math
import re
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import Any

import numpy as np

from rollserve import logs
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Chunk, GroupJob, SampleJob, Terms
from rollserve.core.model import OWN_LAYERS, ModelCard, ModelRecord, Module
from rollserve.core.requests import Sampling
from rollserve.errors import StartError
from rollserve.weights import experts
from rollserve.weights.tensors import TensorSpec, encode_header

PROBE_CONFIG = {"r": 1, "lora_alpha": 1, "peft_version": "0.19"}

_EXPERTS = "experts"

_PROMPT_TOKENS = 8
_LOGPROBS = 20
# Each layer's output moves by about this share of its input.
_STRENGTH = 0.5
# A GPU need not repeat itself exactly, so the change is held against what remains of it.
_MARGIN = 4

Generate = Callable[[str, GroupJob, SampleJob, Any], AsyncGenerator[Chunk]]
Probe = AbstractAsyncContextManager[Any]
"""Holds other weights in the engine, and gives what `generate` takes to use them."""


def kinds_of_layer(record: ModelRecord) -> dict[str, dict[str, Module]]:
    """Each layer once, by a trainer's name for it. A kind is that name with * for its numbers."""
    kinds: dict[str, dict[str, Module]] = defaultdict(dict)
    for name in record.first_names().values():
        kinds[re.sub(r"\b[0-9]+\b", "*", name)][name] = record.modules[name]
    for number, known in record.experts.items():
        for part, nested in (("gate_up", ".base_layer"), ("down", "")):
            inputs, outputs = experts.sizes(known, part)
            kinds[f"experts.{part}_proj"][f"model.layers.{number}.mlp.experts{nested}"] = Module(
                target=_EXPERTS, in_features=inputs, out_features=outputs, count=known.count
            )
    return kinds


def probe_adapter(modules: dict[str, Module], strength: float = _STRENGTH) -> bytes:
    """A safetensors file that changes these layers."""
    chance, tensors = np.random.default_rng(0), {}
    for name, module in modules.items():
        inputs, outputs = module.in_features, module.out_features
        spread = 1 / math.sqrt(min(inputs, outputs) if "embed" in name else inputs)
        tensors[f"{name}.lora_A.weight"] = chance.normal(0, spread, (module.count, inputs))
        tensors[f"{name}.lora_B.weight"] = chance.normal(0, strength, (outputs, module.count))
    header = encode_header(TensorSpec(name, "F64", each.shape) for name, each in tensors.items())
    return b"".join([header, *(each.tobytes() for each in tensors.values())])


async def check_full_weights(card: ModelCard, generate: Generate, probe: Probe) -> None:
    await find_ignored(generate, _text(card), nullcontext(), {"": probe})


async def withdraw_ignored_layers(
    record: ModelRecord,
    generate: Generate,
    load: Callable[[bytes], Probe],
    picture: ModelInput | None,
) -> None:
    """The tower's layers are probed with `picture`."""
    kinds = kinds_of_layer(record)
    tower = [kind for kind in kinds if kind.startswith(tuple(record.tower))]
    text = [kind for kind in kinds if kind not in tower]
    ours = [
        kind
        for kind in text
        if all(module.target.startswith(OWN_LAYERS) for module in kinds[kind].values())
    ]
    for prompt, own in ((_text(record.card), text), (picture, [text[0], *tower])):
        if prompt is None:
            continue
        probes = {kind: load(probe_adapter(kinds[kind])) for kind in own}
        control = load(probe_adapter(kinds[own[0]], strength=0))
        spared = [] if prompt is picture else ours  # An ignored tower is only withdrawn.
        for kind in await find_ignored(generate, prompt, control, probes, spared):
            logs.warn("layer withdrawn", kind=kind)
            if _EXPERTS in (targets := {module.target for module in kinds[kind].values()}):
                raise StartError("the self-check found that vLLM ignores adapters on these experts")
            record.refuse(targets, "the self-check found that vLLM ignores its adapter")


def _text(card: ModelCard) -> ModelInput:
    return ModelInput.of(range(1, min(_PROMPT_TOKENS + 1, card.max_model_len)))


async def find_ignored(
    generate: Generate,
    prompt: ModelInput,
    control: Probe,
    probes: Mapping[str, Probe],
    ours: Collection[str] = (),
) -> list[str]:
    """The probes that changed nothing. If that is all that vLLM applies, the start fails."""
    sample = SampleJob(0)
    sampling = Sampling(temperature=0, logprobs=_LOGPROBS)

    async def likeliest(loaded: Any = None) -> list[float]:
        job = GroupJob(Terms(cache_salt=(own := uuid.uuid4().hex)), prompt, sampling, 1, [sample])
        async with aclosing(generate(own, job, sample, loaded)) as chunks:
            (chunk,) = [each async for each in chunks]
        return chunk.columns.tops()[0][1]

    async def under(probe: Probe) -> list[float]:
        async with probe as loaded:
            return await likeliest(loaded)

    before, unchanged = await likeliest(), await under(control)
    changes = {name: math.dist(unchanged, await under(probe)) for name, probe in probes.items()}
    remains = math.dist(before, await likeliest())
    largest = max(changes[name] for name in probes.keys() - ours or probes)
    if not largest > _MARGIN * remains:  # Either may be NaN.
        raise StartError(
            f"the self-check failed: a probe's weights moved logprobs by "
            f"{largest:.3g}, and {remains:.3g} remained without them. Pushes would "
            "not take effect as they should with this model, these settings and this vLLM."
        )
    return [name for name, change in changes.items() if change <= _MARGIN * remains]
