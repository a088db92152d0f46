"""Routing replay and full weights on a mixture of experts, and adapters on its experts."""

import asyncio

import pytest
import torch

from tests.support import models
from tests.support.engine import bare_engine, real_cluster
from tests.support.families import FAMILIES, save_family
from tests.support.in_process import request, samples, until
from tests.support.parity import ON_GPU, gap

PROMPT = list(range(10, 310))
NEEDS_GPU = pytest.mark.skipif(not ON_GPU, reason="vLLM has that only on a GPU")
ARGUMENTS = {"kv_cache_memory_bytes": 2**27, "max_num_seqs": 8}
if ON_GPU:  # Otherwise a timing decides whether Inductor tries to pad Mixtral's router.
    padding = {"inductor_compile_config": {"force_shape_pad": True}}
    ARGUMENTS |= {"gpu_memory_utilization": 0.05, "compilation_config": padding}


@torch.no_grad()
def assert_routed(model, prompt, sample):
    """Where two experts all but tie, either may win."""
    ids = torch.tensor([prompt + sample.token_ids[:-1]])
    logits = torch.stack(model(ids, output_router_logits=True).router_logits, 1)
    given = torch.tensor(sample.routed_experts)
    assert given.shape == (ids.shape[1], 2, 2)
    chosen = logits.gather(-1, given).sort(descending=True).values
    assert (chosen - logits.topk(2).values).abs().max() < models.TOLERANCE


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3-MoE",
        pytest.param("Mixtral", marks=pytest.mark.long),
        pytest.param("gpt-oss", marks=[pytest.mark.long, NEEDS_GPU]),
    ],
)
async def test_every_position_has_its_experts(name, tmp_path):
    base = save_family(FAMILIES[name], tmp_path / "model")
    arguments = ARGUMENTS | {"enable_return_routed_experts": True}
    settings = {"engine_args": arguments, "dtype": "float32", "full_weights": True}
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):

        async def check(model, prompt, **options):
            asked = request([prompt], ignore_eos=True, return_routed_experts=True, **options)
            found = samples(result := await door.run(asked))
            assert models.gap(model, result.groups[0]) < models.TOLERANCE
            for sample in found:
                assert_routed(model, prompt, sample)
            return found[0]

        async def interrupted(interrupt, **options):
            before = fleet.delivered
            running = asyncio.create_task(check(base, [5], max_tokens=500, **options))
            await until(lambda: fleet.delivered > before)
            await interrupt()
            return await running

        async def lose_replica():
            fleet.replace_replica(*fleet.replicas())

        await check(base, PROMPT)
        await check(base, [*PROMPT, 7], n=3)  # It hits the prefix cache.
        assert (await check(base, PROMPT, stop="e", max_tokens=200)).stop_reason == "e"
        assert (await interrupted(lambda: door.abort("a"), request_id="a")).finish_reason == "abort"
        await interrupted(lose_replica)
        assert fleet.jobs[-1].samples[0].generated

        # In memory its experts are fused, and in its checkpoint they are not.
        with torch.no_grad():
            for parameter in base.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        await fleet.push_model(base.state_dict())
        await check(base, PROMPT, policy="p")


@pytest.mark.long
@NEEDS_GPU
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Mixtral", "gpt-oss"])
async def test_expert_adapters_agree_with_peft(name, tmp_path):
    base = save_family(FAMILIES[name], tmp_path)
    # With so many slots, a decode step takes vLLM's path for few tokens, as a large model's does.
    options = {"dtype": "bfloat16", "expert_adapters": True, "max_lora_rank": 8, "max_loras": 16}
    async with bare_engine(tmp_path, engine_args=ARGUMENTS, **options) as bare:
        gaps = {"the base": await gap(bare, base, None, base)}
        for parts in (["gate_up_proj", "down_proj"], ["gate_up_proj"], ["down_proj"]):
            targets = [f"experts.{each}" for each in parts]
            trained = models.with_adapter(
                base, 0, std=0.3, target_modules=[], target_parameters=targets
            )
            assert await gap(bare, trained, None, base) > 1
            gaps[str(parts)] = await gap(bare, trained, await bare.push(trained), base)
            gaps[f"the base after {parts}"] = await gap(bare, base, None, base)
    print(name, gaps)
    assert max(gaps.values()) < 1
