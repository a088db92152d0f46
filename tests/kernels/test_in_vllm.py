"""LoRA, the sampler and drafts inside real vLLM, in float32. Attention's kernel needs 16 bits."""

import asyncio

import pytest
import torch

from rollserve.engine import config
from rollserve.engine.kernels.truncation import reference
from tests.support import models
from tests.support.engine import bare_engine, real_cluster
from tests.support.families import FAMILIES, changed, save_family
from tests.support.in_process import request, until
from tests.support.kernels import ON_GPU
from tests.support.parity import train_all
from tests.support.seeing import asking, picture, save_seeing, seen_gap

PROMPT = list(range(10, 30))
EXTRAS = {"return_sampling_mask": True, "return_untruncated_logprobs": True}


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The reference stays on the CPU. There, Triton's interpreter runs the engine's kernels."""
    monkeypatch.setattr(config, "_has_kernels", lambda: True)


def options(**engine):
    engine = {"kv_cache_memory_bytes": 2**26, "max_num_batched_tokens": 64} | engine
    engine |= {"max_num_seqs": 24}
    engine |= {"gpu_memory_utilization": 0.05} if ON_GPU else {}
    own = {"dtype": "float32", "max_model_len": 64, "max_lora_rank": 8, "self_check": False}
    return own | {"engine_args": engine, "slow": True}


async def test_one_batch_mixes_versions_and_settings_and_a_seed_survives_a_move(tmp_path):
    base = models.save_model(tmp_path, seed=0)
    trained = [models.with_adapter(base, 1), models.with_adapter(base, 2, r=3)]
    async with bare_engine(tmp_path, **options()) as bare:
        assert bare.engine.build.kernels == ["lora", "sampler", "drafts"]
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


def accepted(engine):
    (family,) = [each for each in engine.metrics() if each.name.endswith("num_accepted_tokens")]
    return family.samples[0].value


@pytest.mark.long
async def test_drafts_change_no_sample_across_stops_limits_a_switch_and_a_lost_replica(tmp_path):
    base = models.save_model(tmp_path, seed=0)
    trained = {version: models.with_adapter(base, version) for version in (1, 2)}
    # That leaves LoRA to vLLM, which is far quicker than the interpreter.
    settings = options(fully_sharded_loras=not ON_GPU)
    async with real_cluster(tmp_path, tmp_path / "store", **settings) as (fleet, door):
        await fleet.push_model(trained[1])

        async def run(*owns, drafts=True, **fields):
            fleet.backend.build.multi_step = drafts
            prompts = [{"token_ids": PROMPT, "seed_index": 0, "sampling": own} for own in owns]
            fields |= {"max_tokens": 99, "seed": 3, "ignore_eos": True, "logprobs": 2}
            groups = (await door.run(request(prompts, policy="p", **fields))).groups
            for group in groups:
                models.assert_exact_by_span(trained, group)
            return [group.samples[0] for group in groups]

        (whole,) = await run({}, drafts=False)
        assert (len(whole.token_ids), accepted(fleet.backend)) == (64 - len(PROMPT), 0)
        tokens, tokenizer = whole.token_ids, fleet.backend._llm.tokenizer
        text = next(filter(str.isascii, map(tokenizer.decode, tokens[20:])))
        cases = [{}, {"max_tokens": 33}, {"stop_token_ids": [tokens[26]]}, {"stop": text}]
        cases.append({"seed": 4, "max_tokens": 40})
        edited = {
            "frequency_penalty": 0.1,
            "logit_bias": {7: 2},
            "min_tokens": 8,
            "max_tokens": 14,
        }
        # The first run is all that the drafter knows. The last sample has nothing to draft from.
        (first,), drafted = await run({}), await run(*cases)
        await until(lambda: accepted(fleet.backend) > 20)
        assert first.token_ids == tokens
        for ours, plain in zip(drafted, await run(*cases, drafts=False), strict=True):
            assert (ours.token_ids, ours.stop_reason) == (plain.token_ids, plain.stop_reason)
            assert ours.top_logprobs[-1].token_ids == plain.top_logprobs[-1].token_ids

        # Samples with masks, with edited logits and with neither share their bursts.
        async def draw(**own):
            asked = request([PROMPT], policy="p", seed=3, ignore_eos=True, **own)
            return (await door.run(asked)).groups[0].samples[0].token_ids

        fleet.backend.build.multi_step = False
        one_by_one, fleet.backend.build.multi_step = await draw(**edited), True
        masked = {"return_sampling_mask": True, "max_tokens": 12}
        beside = await asyncio.gather(draw(**masked), *(draw(**edited) for _ in range(2)))
        assert beside == [tokens[:12], *[one_by_one] * 2]

        async def interrupted(unknown_seed, **fields):
            before = fleet.delivered
            running = asyncio.create_task(run({}, {"seed": unknown_seed}, **fields))
            await until(lambda: fleet.delivered > before + 2)
            return running

        running = await interrupted(5)
        fleet.replace_replica(*fleet.replicas())
        assert (await running)[0].token_ids == tokens
        assert any(each.generated for job in fleet.jobs for each in job.samples)

        running = await interrupted(6, on_update="switch")
        await fleet.push_model(trained[2])
        assert len((await running)[1].versions) == 2


async def test_drafts_that_were_learned_before_a_push_of_full_weights_change_no_sample(tmp_path):
    base = models.save_model(tmp_path / "base", seed=0)
    trained = train_all(base, tmp_path / "push")
    async with bare_engine(tmp_path / "base", full_weights=True, **options()) as bare:

        async def draw(**own):
            return await bare.sample(PROMPT, temperature=0, max_tokens=32, **own)

        old = await draw()
        await bare.engine.replace(tmp_path / "push")
        samples = [await draw(), await draw()]
        await until(lambda: accepted(bare.engine))
        bare.engine.build.multi_step = False
        one_by_one = await draw()
    for sample in samples:
        assert sample.token_ids == one_by_one.token_ids != old.token_ids
        models.assert_matches(trained, PROMPT, sample.token_ids.tolist(), sample.logprobs)


async def test_a_hybrids_state_stays_right_through_hits_bursts_and_block_boundaries(tmp_path):
    """In float32, which vLLM's own kernels for it do not take."""
    narrow = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 4}
    base = save_family(changed(FAMILIES["Qwen3.5, text"], **narrow), tmp_path)
    settings = options(mamba_ssm_cache_dtype="float32", max_num_batched_tokens=256)
    async with bare_engine(tmp_path, **settings | {"max_model_len": 400, "max_loras": 0}) as bare:
        assert "delta_rule" in bare.engine.build.kernels
        block = bare.config.cache_config.block_size
        prompt = [10 + at % 200 for at in range(block - 5)]
        asked = [(prompt, 11), (prompt, 11), ([7], 3)]
        samples = await asyncio.gather(*(bare.sample(ids, max_tokens=n) for ids, n in asked))
        asked.append(([*prompt, *samples[0].token_ids, 5, 6], 2))
        samples.append(await bare.sample(asked[-1][0], max_tokens=2))
    assert [each.cached_tokens for each in samples] == [0, block - 16, 0, block - 16]
    for (ids, _), sample in zip(asked, samples, strict=True):
        models.assert_matches(base, ids, sample.token_ids.tolist(), sample.logprobs)


async def test_a_prefill_skips_the_layers_without_keys_unless_it_is_scored(tmp_path):
    """This Gemma 4 also has windows, and keys that are its values."""
    twins = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    base = save_family(changed(FAMILIES["Gemma 4, shared keys"], **twins), tmp_path)
    trained = [models.with_adapter(base, seed) for seed in (1, 2)]
    async with bare_engine(tmp_path, **options()) as bare:
        assert bare.config.cache_config.kv_sharing_fast_prefill
        adapters = [*[await bare.push(each) for each in trained], None]
        # They arrive while the first step runs, and so share one, and the last is cut in two.
        prompts = [PROMPT[:3], PROMPT[::-1], PROMPT, PROMPT[5:] * 2]
        cases = list(zip(prompts, [2, 0, 1, 0], strict=True))
        samples = await asyncio.gather(
            *(bare.sample(ids, adapters[at], max_tokens=2) for ids, at in cases)
        )
        scored = await bare.sample(PROMPT, adapters[0], max_tokens=1, prompt_logprobs=0)
    for (ids, at), sample in zip(cases, samples, strict=True):
        model = [*trained, base][at]
        models.assert_matches(model, ids, sample.token_ids.tolist(), sample.logprobs)
    models.assert_matches(trained[0], PROMPT[:1], PROMPT[1:], scored.prompt_scores.logprobs[1:])


@pytest.mark.long
async def test_a_prefill_that_skips_layers_sees_images(tmp_path, monkeypatch):
    shared = changed(FAMILIES["Gemma 4"], **FAMILIES["Gemma 4, shared keys"].options)
    monkeypatch.setitem(FAMILIES, "Gemma 4", shared)
    base, processor = save_seeing("Gemma 4", tmp_path / "model")
    settings = options(max_num_batched_tokens=4096) | {"max_model_len": 128}
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):
        assert fleet.backend._llm.vllm_config.cache_config.kv_sharing_fast_prefill
        text = r".*language_model.*\.(q|o|up|down)_proj"
        await fleet.push_model(trained := models.with_adapter(base, 1, target_modules=text))
        images = [picture(1), picture(2)]
        asked = request([[asking([each])] for each in images], policy="p", max_tokens=2, seed=1)
        groups = (await door.run(asked)).groups
    for group, (own, other) in zip(groups, [images, images[::-1]], strict=True):
        drawn = group.prompt_token_ids, group.samples[0]
        assert seen_gap(trained, processor, [own], *drawn) < 1
        assert seen_gap(trained, processor, [other], *drawn) > 2
        assert seen_gap(base, processor, [own], *drawn) > 2


@pytest.mark.long
async def test_drafts_after_an_image_have_their_own_positions(tmp_path):
    """With Qwen's RoPE, an image takes fewer positions than it has tokens."""
    base, processor = save_seeing("Qwen2.5-VL", tmp_path / "model")
    settings, images = options() | {"max_model_len": 128}, [picture(1, 128, 128)]
    async with real_cluster(tmp_path / "model", tmp_path / "store", **settings) as (fleet, door):
        trained = models.with_adapter(base, 1, 0.3, target_modules=["qkv", "q_proj", "up_proj"])
        await fleet.push_model(trained)
        asked = request([[asking(images)]], policy="p", max_tokens=24, seed=1, ignore_eos=True)
        (first,), (drafted,) = [(await door.run(asked)).groups for _ in range(2)]
        await until(lambda: accepted(fleet.backend))
    assert drafted.samples[0].token_ids == first.samples[0].token_ids
    drawn = processor, images, drafted.prompt_token_ids, drafted.samples[0]
    assert seen_gap(trained, *drawn) < 1 < seen_gap(base, *drawn)
