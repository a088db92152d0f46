"""The LoRA kernels and the sampler inside real vLLM, in float32. Attention's needs 16 bits."""

import asyncio

import pytest
import torch

from rollserve.engine.kernels.truncation import reference
from tests.support import models
from tests.support.engine import bare_engine
from tests.support.kernels import ON_GPU

PROMPT = list(range(10, 30))
EXTRAS = {"return_sampling_mask": True, "return_untruncated_logprobs": True}


@pytest.fixture(autouse=True)
def device():
    """The reference stays on the CPU."""


async def test_one_batch_mixes_versions_and_settings_and_a_seed_survives_a_move(tmp_path):
    base = models.save_model(tmp_path, seed=0)
    trained = [models.with_adapter(base, 1), models.with_adapter(base, 2, r=3)]
    arguments = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 8, "max_num_batched_tokens": 64}
    if ON_GPU:
        arguments["gpu_memory_utilization"] = 0.05
    else:
        arguments["worker_cls"] = "tests.support.interpreted_worker.Worker"
    options = {"dtype": "float32", "max_model_len": 48, "max_lora_rank": 8, "self_check": False}
    async with bare_engine(tmp_path, engine_args=arguments, **options) as bare:
        assert bare.engine.build.kernels == ["lora", "sampler"]
        first, second = [await bare.push(each) for each in trained]
        cases = [
            (base, None, {}),
            (trained[0], first, {"temperature": 0.7, "top_p": 0.9, "logprobs": 2} | EXTRAS),
            (trained[1], second, {"top_k": 5, "min_p": 0.1}),
            (trained[1], second, {"temperature": 0}),
            (trained[0], first, {"logit_bias": {7: 4.0}}),
        ]
        samples = await asyncio.gather(
            *(bare.sample(PROMPT, adapter, seed=5, **own) for _, adapter, own in cases)
        )
        begun = samples[1].token_ids[:2]
        moved = await bare.sample(PROMPT, first, seed=5, generated=begun, **cases[1][2])
    assert begun + moved.token_ids == samples[1].token_ids
    for (model, _, own), sample in zip(cases, samples, strict=True):
        logits = models.logits_for(model, PROMPT, sample.token_ids).clone()
        logits[:, 7] += own.get("logit_bias", {7: 0})[7]
        neutral = {"temperature": 1, "min_p": 0, "top_k": 0, "top_p": 1}
        settings = torch.tensor([own.get(*each) for each in neutral.items()])
        wanted = reference(logits, settings.expand(4, 4))
        gaps = wanted[range(4), sample.token_ids.tolist()] - torch.tensor(sample.logprobs)
        assert gaps.abs().max() < models.TOLERANCE
        if "logprobs" in own:
            assert sample.columns.top_ids.tolist() == wanted.topk(2).indices.ravel().tolist()
            assert sample.columns.mask_ids.tolist() == wanted.isfinite().nonzero()[:, 1].tolist()
            whole = models.pick(logits / own["temperature"], sample.token_ids.tolist())
            assert (whole - torch.tensor(sample.columns.untruncated)).abs().max() < models.TOLERANCE
