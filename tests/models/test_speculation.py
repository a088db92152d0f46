"""vLLM's own speculation, which has its sampler in place of ours."""

from tests.support import models
from tests.support.engine import bare_engine

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}


async def test_an_adapter_is_exact_with_vllms_drafts(tmp_path):
    trained = models.with_adapter(models.save_model(tmp_path, seed=0), 1)
    options = {"speculative_config": NGRAM, "max_model_len": 64, "self_check": False}
    async with bare_engine(tmp_path, **options) as bare:
        assert not bare.engine.build.multi_step
        sample = await bare.sample(prompt := [10, 11, 12] * 4, await bare.push(trained))
    models.assert_matches(trained, prompt, sample.token_ids.tolist(), sample.logprobs)
