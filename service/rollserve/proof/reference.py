"""Computes a `Reference` with transformers alone, in a process that never imports vLLM.

python -m rollserve.proof.reference FOLDER OUTPUT < SUBJECT
"""

import io
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers

from rollserve.core.overrides import override
from rollserve.proof import precision, probes
from rollserve.proof.layerwise import Layerwise
from rollserve.proof.probes import FIRST_TOKENS, SCORED_TOKENS, Layer, Probe, Reference, Subject

# An adapter changes each weight by this share of their spread.
_STRENGTH = 0.5
_SPECIAL_LENGTHS = {
    "sliding_window": "the sliding window",
    "attention_chunk_size": "an attention chunk",
    "original_max_position_embeddings": "RoPE's original length",
}
_QUERIES_AT_ONCE = 1024


def compute(folder: Path, subject: Subject) -> Reference:
    trusted = {"trust_remote_code": subject.trust_remote_code}
    override(
        config := transformers.AutoConfig.from_pretrained(folder, **trusted), subject.overrides
    )
    if quantized := getattr(config, "quantization_config", None):
        if quantized.get("quant_method") not in ("fp8", "mxfp4"):
            raise ValueError(f"it does not undo {quantized.get('quant_method')} quantization")
        quantized["dequantize"] = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "config": config}

    def passes(dtype: str, rough: bool) -> _Passes:
        load = partial(auto.from_pretrained, folder, dtype=dtype, **plain, **trusted)
        rounding = subject.fp8 and rough, subject.fp8_cache and rough
        layers = Layerwise(load, device, partial(precision.round_layer, *rounding))
        return _Passes(layers, reference, pixels, device)

    reference = _text_probes(config, subject)
    pixels = _add_picture(reference, folder, subject) if subject.images is not None else {}
    exact = passes("float32", rough=False)
    reference.probes += exact.adapter_probes(subject.experts) if subject.adapters else []
    for probe, logprobs in zip(reference.probes, exact.run(), strict=True):
        probe.logprobs = logprobs
    del exact
    # A layer that is never called has no sizes, and PEFT's adapter on it would do nothing.
    reference.probes = [e for e in reference.probes if all(map(any, e.layers.values()))]
    if subject.dtype != "float32" or subject.fp8 or subject.fp8_cache:
        for probe, found in zip(reference.probes, passes(subject.dtype, True).run(), strict=True):
            probe.error = probes.gap(found, probe.logprobs)
    if not all(probes.gap(each.logprobs, 0) + each.error < torch.inf for each in reference.probes):
        raise ValueError("its logits overflow")
    return reference


def _text_probes(config: Any, subject: Subject) -> Reference:
    text, first = config.get_text_config(), min(FIRST_TOKENS, subject.longest)
    special = {subject.usual: f"{subject.usual} tokens"}
    for name, value in _fields(text.to_dict()):
        if name in _SPECIAL_LENGTHS and value:
            special[value] = f"{_SPECIAL_LENGTHS[name]} of {value} tokens"
    found, ends = [Probe(name="on the first tokens", length=first)], {first: first // 3}
    for length, name in sorted(special.items()):
        if first < (end := length + FIRST_TOKENS) <= subject.longest:
            found.append(Probe(name=f"past {name}", length=end))
            ends[end] = max(1, length - 4)
    marks = [value for name, value in _fields(config.to_dict()) if "_token_i" in name]
    ids = probes.make_text(text.vocab_size, marks, ends)
    start = getattr(text, "bos_token_id", None)
    return Reference(text=[ids[0] if start is None else start, *ids[1:]], probes=found)


def _fields(values: dict[str, Any]) -> Iterator[tuple[str, int]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _fields(value)
        elif isinstance(value, int):
            yield str(name), value


def _add_picture(reference: Reference, folder: Path, subject: Subject) -> dict[str, Any]:
    """Gives what the model takes beside the ids."""
    load, trusted = transformers.AutoProcessor.from_pretrained, subject.trust_remote_code
    processor, image = load(folder, trust_remote_code=trusted), io.BytesIO(probes.make_picture())
    made = processor(
        text=[str(processor.image_token)],
        images=[[PIL.Image.open(image)]],
        add_special_tokens=False,
        return_tensors="pt",
        **subject.images or {},
    )
    ids, before, after = made.pop("input_ids"), reference.text[:4], reference.text[4:FIRST_TOKENS]
    reference.picture = [*before, *ids[0].tolist(), *after]
    reference.probes.append(Probe(name="after an image", length=len(reference.picture), sees=True))
    made.pop("attention_mask", None)
    pad = partial(torch.nn.functional.pad, pad=(len(before), len(after)))
    return {name: pad(each) if "token_type" in name else each for name, each in made.items()}


class _Passes:
    """A probe's adapter is merged into each of its layers for as long as that runs."""

    def __init__(self, layers: Layerwise, reference: Reference, pixels: Any, device: str) -> None:
        self._layers, self._model, self._reference = layers, layers.model, reference
        self._pixels, self._device = pixels, device
        self._own = threading.local()
        self._weights: dict[Any, dict[str, str]] = {}
        """By module, a trainer's name for each weight that can have an adapter."""
        for name, module in self._model.named_modules():
            if isinstance(module, torch.nn.Linear) or module is self._model.get_input_embeddings():
                self._weights[module] = {name: "weight"}
            elif name.endswith(".experts") and hasattr(module, "gate_up_proj"):
                self._weights[module] = {f"{name}.base_layer": "gate_up_proj", name: "down_proj"}
            code = sys.modules[type(module).__module__]
            if attend := getattr(code, "eager_attention_forward", None):
                pieces = attend if isinstance(attend, partial) else partial(_in_pieces, attend)
                vars(code)["eager_attention_forward"] = pieces
        for module in self._weights:
            module.register_forward_pre_hook(self._merge)
            module.register_forward_hook(self._restore)

    def adapter_probes(self, experts: bool) -> list[Probe]:
        """One for each kind of layer. The first pass gives each layer its sizes."""
        of_text = {*self._model.get_decoder().modules(), self._model.get_output_embeddings()}
        kinds: dict[tuple[str, bool], dict[str, Layer]] = defaultdict(dict)
        for module, weights in self._weights.items():
            for name, weight in weights.items():
                if (experts or weight == "weight") and (module in of_text or self._pixels):
                    kinds[probes.kind_of(name), module not in of_text][name] = Layer(0, 0, 0, 0)
        lengths = self._reference.probes[0].length, len(self._reference.picture)
        return [
            Probe(name=f"with an adapter on {kind}", length=lengths[sees], sees=sees, layers=layers)
            for (kind, sees), layers in kinds.items()
        ]

    def run(self) -> list[list[float]]:
        return self._layers.run(partial(self._logprobs, each) for each in self._reference.probes)

    def _logprobs(self, probe: Probe) -> list[float]:
        self._own.probe, count = probe, min(SCORED_TOKENS, probe.length - 1)
        tokens = self._reference.picture if probe.sees else self._reference.text[: probe.length]
        ids = torch.tensor([tokens], device=self._device)
        more = {
            name: each.to(self._device, self._model.dtype if each.is_floating_point() else None)
            for name, each in (self._pixels if probe.sees else {}).items()
        }
        logits = self._model(
            input_ids=ids, **more, use_cache=False, logits_to_keep=count + 1
        ).logits
        logprobs = logits[0, -count - 1 : -1].float().log_softmax(-1)
        return list(logprobs.gather(1, ids[0, -count:, None]).ravel().tolist())

    def _merge(self, module: Any, _: Any) -> None:
        self._own.plain, layers = {}, self._own.probe.layers
        for name, attribute in self._weights[module].items():
            if name in layers:
                self._own.plain[attribute] = weight = getattr(module, attribute)
                inputs_first = _has_inputs_first(module, attribute)
                shape = (weight.mT if inputs_first else weight).shape
                if not layers[name].experts:
                    spread = _STRENGTH * weight.flatten()[: 2**20].float().std().item()
                    layers[name] = Layer(shape[-1], shape[-2], shape[:-2].numel(), spread)
                a, b = (torch.tensor(e).to(weight) for e in probes.factors(name, layers[name]))
                pair = (a, b.T) if inputs_first else (b.T, a)
                stacked = weight.view(-1, *weight.shape[-2:])
                merged = stacked.addcmul(pair[0][:, :, None], pair[1][:, None]).view_as(weight)
                setattr(module, attribute, torch.nn.Parameter(merged, False))

    def _restore(self, module: Any, *_: Any) -> None:
        for attribute, weight in self._own.plain.items():
            setattr(module, attribute, weight)
        self._own.plain = {}


def _has_inputs_first(module: Any, attribute: str) -> bool:
    if attribute == "weight":
        return not isinstance(module, torch.nn.Linear)
    return bool(module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1])


def _in_pieces(
    attend: Any,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *args: Any,
    **more: Any,
) -> Any:
    """All weights of a long probe at once would not fit."""
    outputs, mask = [], attention_mask
    for start in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        own = mask[:, :, rows] if mask is not None and mask.shape[2] > 1 else mask
        outputs.append(attend(module, query[:, :, rows], key, value, own, *args, **more)[0])
    return torch.cat(outputs, 1), None


def main(folder: Path, output: Path, subject: Subject) -> None:
    """Writes the reference, or else why there is none."""
    transformers.logging.disable_progress_bar()
    doubt = None
    for images in [subject.images, None][: 1 + (subject.images is not None)]:
        try:
            found = compute(folder, subject.model_copy(update={"images": images}))
        except Exception as error:
            traceback.print_exc()
            output.write_text(doubt := f"{type(error).__name__}: {error}".partition("\n")[0])
        else:
            output.write_text(found.model_copy(update={"doubt": doubt}).model_dump_json())
            return
    sys.exit(os.EX_DATAERR)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), Subject.model_validate_json(sys.stdin.read()))
