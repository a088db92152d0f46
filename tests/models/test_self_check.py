"""The self-check in a real engine, with faults planted in it."""

import pytest

from rollserve.errors import StartError
from tests.support.families import FAMILIES, changed, save_family
from tests.support.parity import ON_GPU
from tests.support.planted import plantable_engine

SMALL = {"kv_cache_memory_bytes": 2**29, "max_num_seqs": 4, "enforce_eager": True}
SMALL |= {"gpu_memory_utilization": 0.03} if ON_GPU else {}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAULTS = {
    "theta": "on the first tokens",
    "dropped_head": "on the first tokens",
    "attention_scale": "on the first tokens",
    "logit_scale": "on the first tokens",
    "permuted_shard": "on the first tokens",
    "skipped_mlp": "on the first tokens",
    "short_window": "past the sliding window of 80 tokens",
    "positions_that_stop": "past 128 tokens",
    "unwritten_keys": "in decoding",
    "stale_block": "after a prefix hit",
}


async def test_each_planted_fault_is_named(tmp_path):
    save_family(changed(FAMILIES["Mistral"], sliding_window=80), tmp_path)
    async with plantable_engine(tmp_path, engine_args=SMALL) as (engine, check):
        found = engine.build.agreement
        assert (0 < found.gap < 1e-4, found.limit, found.longest_probe) == (True, 1e-3, 192)
        assert (engine.build.warnings, engine.record.refused) == ([], {})
        for fault, probe in FAULTS.items():
            with pytest.raises(StartError, match=f"logprobs {probe} are .* at most 0.001. Likely"):
                await check(fault)
        for fault, layer, reason in [
            ("doubled_adapter", "mlp.down_proj", "from PEFT's, over 0.001"),
            ("ignored_adapter", "self_attn.o_proj", "vLLM ignores its adapter"),
        ]:
            refused = (await check(fault)).refused
            assert refused.keys() == {f"model.layers.{at}.{layer}" for at in range(2)}
            assert all(reason in each for each in refused.values())
        with pytest.raises(StartError, match="a probe's weights moved logprobs by 0,"):
            await check("ignored_adapters")


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model", [SMOL, "HuggingFaceTB/SmolVLM-256M-Instruct"])
async def test_a_trained_model_raises_no_alarm(model, dtype):
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}  # A tile takes a CPU seconds.
    arguments = SMALL | ({} if model == SMOL else whole)
    options = {"dtype": dtype, "max_model_len": 2048, "engine_args": arguments}
    async with plantable_engine(model, **options) as (engine, _):
        print(model, dtype, engine.build.agreement, engine.record.refused)
        assert engine.build.warnings == []
        assert not any("from PEFT's" in each for each in engine.record.refused.values())


@pytest.mark.long
async def test_small_faults_show_in_bfloat16_on_trained_weights():
    """It prints the smallest of each kind that does, for docs/vllm.md."""
    options = {"dtype": "bfloat16", "max_model_len": 2048, "max_loras": 0, "engine_args": SMALL}
    async with plantable_engine(SMOL, **options) as (_, check):

        async def shows(fault, size):
            try:
                await check(fault, size)
            except StartError:
                return True
            return False

        for fault in ("theta", "attention_scale", "logit_scale"):
            for share in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1):
                if caught := await shows(fault, 1 + share):
                    break
            print(fault, share)
            assert caught
        heads = [await shows("dropped_head", layer) for layer in range(0, 30, 3)]
        print(f"one head of 270: {sum(heads)} of {len(heads)}")
        assert any(heads)
