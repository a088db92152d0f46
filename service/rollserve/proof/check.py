"""Holds a running engine against the reference, as it really runs.

vLLM tends to load weights without an error and then misread or ignore them. Without a reference,
this still shows that new weights take effect, and that the old ones come back.
"""

import asyncio
import hashlib
import math
import statistics
import uuid
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from rollserve import logs
from rollserve.core.images import image_size
from rollserve.core.inputs import Image, ModelInput
from rollserve.core.jobs import Chunk, GroupJob, SampleJob, Terms
from rollserve.core.model import OWN_LAYERS, ModelRecord
from rollserve.core.requests import Sampling
from rollserve.core.results import ImagePlace
from rollserve.core.status import Agreement
from rollserve.errors import BadRequestError, StartError
from rollserve.proof import probes
from rollserve.proof.probes import FIRST_TOKENS, SCORED_TOKENS, Layer, Probe, Reference
from rollserve.weights import experts

# An engine may be this many times as far from float32 as transformers is with the same precision.
_MARGIN = 3
_FLOAT32_LIMIT = 1e-3
_SIBLINGS = 3
_EXPERTS = "experts"
_CAUSES = {
    "on the first": "vLLM misreads or wrongly shards the config, its overrides or the weights",
    "past": "vLLM's window or RoPE differs; a lower max_model_len would avoid that",
    "after an image": "vLLM's tower or processor differs; max_images 0 would serve text alone",
    "in decoding": "a decode kernel, a CUDA graph or the KV cache; try --no-tuned",
    "after a prefix hit": "the prefix cache, or drafts; try without either",
    "beside an adapter": "vLLM gives a step's adapter to samples that did not ask for it",
    "after an adapter": "vLLM keeps a step's adapter for the next",
    "after a reload": "vLLM does not reload this model as it first loads it",
}

Generate = Callable[[str, GroupJob, SampleJob, Any], AsyncGenerator[Chunk]]
Loaded = AbstractAsyncContextManager[Any]
"""Holds other weights in the engine, and gives what `generate` takes to use them."""


class Check:
    def __init__(
        self, generate: Generate, record: ModelRecord, reference: Reference | None, decodes: bool
    ) -> None:
        """`decodes` is whether the engine can be made to decode given tokens."""
        self._generate, self._record, self._decodes = generate, record, decodes
        longest = min(FIRST_TOKENS, record.card.max_model_len - 1)
        self._reference = reference or Reference(
            text=probes.make_text(record.card.vocab_size, (), {longest: 1}),
            probes=[Probe(name="", length=longest)],
        )
        fitting = [e for e in self._reference.probes if e.length < record.card.max_model_len]
        self._plain = [each for each in fitting if not each.layers]
        self._adapted = [each for each in fitting if each.layers]
        self._usual_error = statistics.median(each.error for each in self._plain)
        self.agreement: Agreement | None = None

    async def base(self, when: str = "") -> None:
        for probe in (known := [each for each in self._plain if each.logprobs]):
            self._hold(probe, await self._score(probe), when or probe.name)
        if known and self._decodes:
            probe, salt = max(known, key=lambda e: e.length * (not e.sees)), uuid.uuid4().hex
            self._hold(probe, await self._decode(probe, salt), when or "in decoding")
            # The drafter now knows their tokens.
            for found in await asyncio.gather(
                *(self._decode(probe, salt) for _ in range(_SIBLINGS))
            ):
                self._hold(probe, found, when or "after a prefix hit")

    async def full_weights(self, scaled: Loaded) -> None:
        before = await self._score(probe := self._plain[0])
        async with scaled:
            change = probes.gap(await self._score(probe), before)
        _check_takes_effect(change, probes.gap(await self._score(probe), before))
        await self.base("after a reload")

    async def adapters(self, load: Callable[[bytes], Loaded]) -> None:
        """Refuses in the record each kind of layer whose adapter is ignored or wrong."""
        record, first = self._record, self._plain[0]
        kinds, before = kinds_of_layer(record), await self._score(first)
        tried = {kind: self._probe_of(kind, layers) for kind, layers in kinds.items()}
        unchanged = {}
        for probe in (first, *(each for each in self._plain if each.sees)):
            async with load(
                probes.make_adapter(_without_effect(next(iter(kinds.values()))))
            ) as loaded:
                unchanged[probe.sees] = await self._score(probe, loaded)
        changes: dict[str, float] = {}
        faults = {}
        of_vllm = [e for e in tried if not tried[e].sees and not self._is_ours(kinds[e])]
        for kind, probe in tried.items():
            if probe.sees in unchanged:
                async with load(probes.make_adapter(probe.layers)) as loaded:
                    # Decoding takes other kernels, but they are the same for all linear layers.
                    decodes = kind in of_vllm[:1] or _EXPERTS in kind.split(".")
                    found, faults[kind] = await self._try(probe, loaded, decodes)
                    if decodes and first.logprobs and not faults[kind]:
                        await self._base_beside(first, loaded)
                changes[kind] = probes.gap(found, unchanged[probe.sees])
            elif record.card.max_images:
                faults[kind] = "could not try its adapter on an image"
        remains = probes.gap(await self._score(first), before)
        for kind in (each for each in changes if not changes[each] > _MARGIN * remains):
            faults[kind] = "found that vLLM ignores its adapter"
        _check_takes_effect(max(changes[each] for each in of_vllm or changes), remains)
        for kind in filter(faults.get, list(faults)):
            if _EXPERTS in kind.split(".") or all(map(faults.get, of_vllm)):
                raise StartError(f"the self-check failed for {kind}: it {faults[kind]}")
            logs.warn("layer withdrawn", kind=kind, reason=faults[kind])
            targets = {record.modules[name].target for name in kinds[kind]}
            record.refuse(targets, f"the self-check {faults[kind]}")

    async def _base_beside(self, probe: Probe, loaded: Any) -> None:
        """An adapter must not reach the other samples of its step, or the step after it."""
        if self._decodes:
            runs = (self._decode(probe, uuid.uuid4().hex, each) for each in (None, loaded))
            self._hold(probe, (await asyncio.gather(*runs))[0], "beside an adapter")
        await self._score(probe, loaded)
        after = self._decode(probe, uuid.uuid4().hex) if self._decodes else self._score(probe)
        self._hold(probe, await after, "after an adapter")

    def _is_ours(self, layers: dict[str, Layer]) -> bool:
        module = self._record.modules.get(next(iter(layers)))
        return module is not None and module.target.startswith(OWN_LAYERS)

    def _probe_of(self, kind: str, layers: dict[str, Layer]) -> Probe:
        """transformers' one, if it has such layers and all of those are offered."""
        own, sees = set(map(self._target, layers)), kind.startswith(tuple(self._record.tower))
        for probe in self._adapted:
            if set(map(self._target, probe.layers)) <= own:
                return probe
        length = len(self._reference.picture) if sees else self._plain[0].length
        return Probe(name="", length=length, sees=sees, layers=layers)

    def _target(self, layer: str) -> object:
        """The same for each of a layer's names."""
        if module := self._record.modules.get(layer):
            return module.target
        return experts.layer_of(layer), layer.endswith("base_layer")

    async def _try(self, probe: Probe, loaded: Any, decodes: bool) -> tuple[list[float], str]:
        """The logprobs with an adapter, and what is wrong with them."""
        try:
            runs = [await self._score(probe, loaded)]
            if decodes and self._decodes and probe.logprobs:
                runs.append(await self._decode(probe, uuid.uuid4().hex, loaded))
        except BadRequestError as error:
            return [math.inf], f"tried its adapter, and {error}"
        gap = max(probes.gap(each, probe.logprobs or each) for each in runs)
        if gap <= (limit := self._limit(probe)):
            return runs[0], ""
        return runs[0], f"found its adapter's logprobs {gap:.3g} from PEFT's, over {limit:.3g}"

    def _limit(self, probe: Probe) -> float:
        return max(_FLOAT32_LIMIT, _MARGIN * max(probe.error, self._usual_error))

    def _hold(self, probe: Probe, found: list[float], name: str) -> None:
        gap, limit, known = probes.gap(found, probe.logprobs), self._limit(probe), self.agreement
        if not gap <= limit:
            cause = next(text for start, text in _CAUSES.items() if name.startswith(start))
            raise StartError(
                f"the self-check failed: logprobs {name} are {gap:.3g} from those of transformers, "
                f"and this model's precision explains at most {limit:.3g}. Likely cause: {cause}."
            )
        longest = max(probe.length, known.longest_probe if known else 0)
        if known and known.gap / known.limit > gap / limit:
            gap, limit = known.gap, known.limit
        self.agreement = Agreement(gap=gap, limit=limit, longest_probe=longest)

    async def _score(self, probe: Probe, loaded: Any = None) -> list[float]:
        sampling = Sampling(max_tokens=0, prompt_logprobs=0)
        sample, salt = SampleJob(0, score_prompt=True), uuid.uuid4().hex
        job = GroupJob(Terms(cache_salt=salt), self._input(probe, 0), sampling, 0, [sample])
        (scores,) = [e.prompt_scores for e in await self._run(job, loaded) if e.prompt_scores]
        return scores.logprobs[1:][-SCORED_TOKENS:].tolist()

    async def _decode(self, probe: Probe, salt: str, loaded: Any = None) -> list[float]:
        count = len(probe.logprobs)
        sample = SampleJob(0, forced=tuple(self._input(probe, 0).token_ids[-count:]))
        prompt, sampling = self._input(probe, count), Sampling(ignore_eos=True)
        job = GroupJob(Terms(cache_salt=salt), prompt, sampling, count, [sample])
        return [each for chunk in await self._run(job, loaded) for each in chunk.columns.logprobs]

    async def _run(self, job: GroupJob, loaded: Any) -> list[Chunk]:
        async with aclosing(self._generate(job.id, job, job.samples[0], loaded)) as chunks:
            return [each async for each in chunks]

    def _input(self, probe: Probe, without: int) -> ModelInput:
        ids = self._reference.picture if probe.sees else self._reference.text
        given = ModelInput.of(ids[: probe.length - without])
        if not probe.sees:
            return given
        own = [at for at, each in enumerate(ids) if each == self._record.card.image_token_id]
        width, height = image_size(data := probes.make_picture())
        place = ImagePlace(start=own[0], end=own[-1] + 1, width=width, height=height)
        return ModelInput(given.token_ids, (Image(data, hashlib.sha256(data).hexdigest(), place),))


def kinds_of_layer(record: ModelRecord) -> dict[str, dict[str, Layer]]:
    """Each layer once, by a trainer's name for it."""
    found = {
        name: (record.modules[name].in_features, record.modules[name].out_features, 1)
        for name in record.first_names().values()
    }
    for number, known in record.experts.items():
        for part, nested in (("gate_up", ".base_layer"), ("down", "")):
            name = f"model.layers.{number}.mlp.{_EXPERTS}{nested}"
            found[name] = *experts.sizes(known, part), known.count
    kinds: dict[str, dict[str, Layer]] = defaultdict(dict)
    for name, (inputs, outputs, count) in found.items():
        spread = 0.5 / math.sqrt(min(inputs, outputs) if "embed" in name else inputs)
        kinds[probes.kind_of(name)][name] = Layer(inputs, outputs, count, spread)
    return kinds


def _without_effect(layers: dict[str, Layer]) -> dict[str, Layer]:
    """A GPU takes other kernels with any adapter, so changes are measured from this one."""
    return {name: each._replace(spread=0) for name, each in layers.items()}


def _check_takes_effect(change: float, remains: float) -> None:
    if not change > _MARGIN * remains:
        raise StartError(
            f"the self-check failed: a probe's weights moved logprobs by {change:.3g}, and "
            f"{remains:.3g} remained without them. Pushes would not take effect as they should "
            "with this model, these settings and this vLLM."
        )
