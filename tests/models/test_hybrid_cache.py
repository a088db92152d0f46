"""A hybrid's prefix cache keeps recurrent state only at some positions. Each is held to PEFT."""

import asyncio
import copy
import random

import torch

from tests.support import models
from tests.support.families import FAMILIES, changed, save_family
from tests.support.parity import ON_GPU, small_engine

# Wide attention makes the KV blocks short.
ROPE = FAMILIES["Qwen3.5, text"].options["rope_parameters"] | {"mrope_section": [6, 5, 5]}
FAMILY = changed(
    FAMILIES["Qwen3.5, text"],
    head_dim=128,
    num_key_value_heads=4,
    max_position_embeddings=1024,
    rope_parameters=ROPE,
)
UNIT, TOKENS = 16, 12


async def test_hits_and_decoding_on_both_sides_of_a_block_boundary(tmp_path):
    base, chance = save_family(FAMILY, tmp_path), random.Random(0)
    base.model.layers[0].linear_attn.A_log.data.fill_(-6)  # So that it forgets slowly.
    base.save_pretrained(tmp_path)
    trained = models.with_adapter(base, 0)
    rough = copy.deepcopy(trained).bfloat16()

    def text(length):
        return [chance.randrange(10, models.VOCAB) for _ in range(length)]

    async with small_engine(FAMILY, tmp_path, ON_GPU, self_check=False) as bare:
        adapter, block = await bare.push(trained), bare.config.cache_config.block_size

        async def check(prompt, count=1):
            samples = await asyncio.gather(
                *(bare.sample(prompt, adapter, max_tokens=TOKENS) for _ in range(count))
            )
            for sample in samples:
                tokens = sample.token_ids.tolist()
                wanted, own = (
                    models.pick(models.logits_for(each, prompt, tokens).float(), tokens)
                    for each in (trained, rough)
                )
                errors.append((own - wanted).abs().mean())
                gaps.append((torch.tensor(sample.logprobs) - wanted).abs().mean())
            return samples

        gaps, errors = [], []
        for length in (block - TOKENS // 2, block, block + 1, 2 * block - 1, 2 * block + UNIT + 3):
            first, *siblings = await check(prompt := text(length), 3)
            shared = (length - 1) // UNIT * UNIT
            assert [each.cached_tokens for each in (first, *siblings)] == [0, shared, shared]
            (next_turn,) = await check(prompt + first.token_ids.tolist() + text(2 * UNIT))
            assert next_turn.cached_tokens >= shared

        # The samples that wait for their prompt's state let the next prompts pass.
        groups = [asyncio.create_task(check(text(block + 2 * UNIT), 3)) for _ in range(2)]
        for first, *siblings in await asyncio.gather(*groups):
            assert [each.cached_tokens for each in (first, *siblings)] == [0, *[block + UNIT] * 2]
    print(block, torch.tensor(gaps) / (error := torch.tensor(errors).mean()))
    assert torch.tensor(gaps).mean() < 2 * error
    assert max(gaps) < 4 * error
