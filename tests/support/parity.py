"""Holds one family's base model, and an adapter on each kind of layer alone, against PEFT."""

import asyncio
import copy
import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from peft import get_peft_model_state_dict

from rollserve.client.weights import open_weights
from rollserve.errors import BadRequestError
from tests.support import models
from tests.support.engine import bare_engine
from tests.support.families import FAMILIES, save_family

ON_GPU = torch.cuda.is_available()
RUN_HERE = [name for name, each in FAMILIES.items() if each.needs_gpu == ON_GPU]
# Longer than any sliding window or block.
PROMPT = list(range(10, 50))


@dataclass
class Parity:
    architecture: str
    gaps: dict[str, float]
    """By kind of layer, as a share of what is allowed."""
    refused: list[str]
    damaged: list[float]
    """The same for one adapter that is left out, and with its rows permuted."""
    warnings: list[str]


def kinds(model):
    found = defaultdict(list)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear or module is model.get_input_embeddings():
            found[re.sub(r"\b\d+\b", "*", name)].append(name)
    return found


def _logprobs(model, tokens):
    return models.pick(models.logits_for(model, PROMPT, tokens).float(), tokens)


async def gap(bare, model, adapter, base):
    count, tokens = (4, 24) if (rough := bare.dtype == "bfloat16") else (1, 4)
    samples = await asyncio.gather(
        *(bare.sample(PROMPT, adapter, seed, max_tokens=tokens) for seed in range(count))
    )

    def under(other):
        return torch.cat([_logprobs(other, each.token_ids.tolist()) for each in samples])

    wanted = under(model)
    gaps = (torch.cat([torch.tensor(each.logprobs) for each in samples]) - wanted).abs()
    found, allowed, moved = gaps.max(), models.TOLERANCE, (under(base) - wanted).abs()
    if rough:
        found, allowed = (
            gaps.mean(),
            2 * (under(copy.deepcopy(model).bfloat16()) - wanted).abs().mean(),
        )
    assert adapter is None or moved.mean() > 2 * allowed, "the adapter is too weak to show a fault"
    return float(found / allowed)


def _permuted(trained):
    state = get_peft_model_state_dict(trained)
    tensors = {name: each.roll(1, 0) if "lora_B" in name else each for name, each in state.items()}
    return tensors, trained.peft_config["default"]


def _forms(base, trained):
    """A wrapper's adapter also comes with its tower's layers, or from its text class."""
    yield (trained,)
    if base.config.get_text_config() is not base.config:
        embedding = base.get_input_embeddings()
        prefix = next(name for name, each in base.named_modules() if each is embedding)
        prefix = prefix.rpartition(".")[0]
        state = get_peft_model_state_dict(trained)
        renamed = {
            name.replace(prefix, "model", 1): each
            for name, each in state.items()
            if prefix in name or "lm_head" in name
        }
        yield renamed, trained.peft_config["default"]


def small_engine(family, folder, compiled, engine_args=(), **options):
    arguments = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 4, "enforce_eager": not compiled}
    arguments |= {"gpu_memory_utilization": 0.03} if ON_GPU else {}
    dtype = "bfloat16" if ON_GPU or family.needs_gpu or family.recurrent else "float32"
    return bare_engine(folder, engine_args=arguments | dict(engine_args), dtype=dtype, **options)


def train_all(base, file):
    """Changes every tensor, and writes the SDK's push of that."""
    trained = copy.deepcopy(base)
    for tensor in trained.state_dict().values():
        tensor += 0.05 * torch.randn_like(tensor)
    file.write_bytes(b"".join(open_weights(trained, None, None).parts(2**30)))
    return trained


async def measure(family, folder, compiled=False, **options):
    base = save_family(family, folder)
    async with small_engine(family, folder, compiled, max_loras=1, **options) as bare:

        async def pushed(trained, *form):
            adapter = await bare.push(*form)
            found = await gap(bare, trained, adapter, base)
            await bare.engine.unload(adapter)
            return found

        gaps, refused, offered = {"the base": await gap(bare, base, None, base)}, set(), []
        for kind, names in kinds(base).items():
            try:
                trained = models.with_adapter(base, 0, std=0.3, target_modules=names)
            except ValueError as error:
                if "incompatible with Mamba" in str(error):  # PEFT itself refuses those.
                    continue
                raise
            try:
                if not kind.startswith(bare.engine.record.unused):
                    gaps[kind] = await pushed(trained, trained)
                offered += names
            except BadRequestError:
                refused.add(kind.rpartition(".")[2])
        trained = models.with_adapter(base, 0, target_modules=offered)
        gaps["all"] = max([await pushed(trained, *form) for form in _forms(base, trained)])
        damaged = [await gap(bare, trained, None, base), await pushed(trained, *_permuted(trained))]
        return Parity(
            type(base).__name__, gaps, sorted(refused), damaged, bare.engine.build.warnings
        )
