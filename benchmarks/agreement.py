"""How closely logprobs agree with PEFT, for rollserve and for stock `vllm serve`.

    python -m benchmarks.agreement [--shape small-hybrid | --shape small-windows]

Only a GPU schedules asynchronously and runs every kernel, so this covers what the tests on a CPU
cannot. It fails if rollserve strays further from PEFT than stock vLLM does in any case, or if a
seeded request does not repeat without drafts.
"""

import asyncio
import random
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import cyclopts
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

from benchmarks import models
from benchmarks.figures import OURS, PEER
from benchmarks.servers import Drawn, Ours, Stock

UNDRAFTED = "rollserve without drafts"
ARMS: dict[str, tuple[type[Ours | Stock], dict[str, Any]]] = {
    PEER: (Stock, {}),
    OURS: (Ours, {}),
    "rollserve synchronous": (Ours, {"async_scheduling": False, "max_model_len": "auto"}),
    UNDRAFTED: (Ours, {"drafts": False}),
}
if torch.cuda.is_available():  # A CPU takes too long for it.
    ARMS["rollserve with n-grams"] = Ours, {"speculative_config": models.NGRAM}
PUSHES = 3
METRICS_SECONDS = 3
# A random model hardly repeats a token otherwise, so only in this case are n-grams right drafts.
NARROW, NARROW_IDS = "eight allowed tokens", 8
# Each arm generates other samples, so equal engines differ by sampling noise.
NOISE, NOISE_OF_LARGEST = 1.1, 2
# By shape, so little that the last case overfills it.
KV_CACHE_GIB = {"small": 1 / 16, "small-hybrid": 1 / 16, "small-windows": 3 / 16}
# One sample at a time, since in bfloat16 the batch changes the last bits.
REPEATABLE = [
    {"max_tokens": 100, "logprobs": 5, "prompt_logprobs": 2},
    {"max_tokens": 300, "stop": ["ing", "the"], "min_tokens": 40},
    {"max_tokens": 70, "temperature": 0.7, "top_k": 3, "logprobs": 8, "presence_penalty": 0.5},
    {"max_tokens": 70, "structured_outputs": {"regex": "[a-z]{150}"}},
]


class Outcome(NamedTuple):
    samples: dict[tuple[str, int], list[Drawn]]
    """By case and version."""
    preemptions: float
    accepted_drafts: float
    repeats: bool


async def generate(server: Ours | Stock, adapters: list[Any], prompts: int) -> Outcome:
    def asked(count: int, length: int, seed: int) -> list[Any]:
        return [(ids, {}) for ids in models.random_prompts(count, length, seed)]

    async def draw(prompts: list[Any], policy: str | None, **options: Any) -> list[Drawn]:
        return await server.draw(prompts, policy, ignore_eos=True, **options)

    await asyncio.sleep(METRICS_SECONDS)
    in_self_check = server.metric("spec_decode_num_accepted_tokens")
    running, policy, policies = {}, None, []
    for version in range(PUSHES + 1):
        batch = draw(asked(prompts, 200, version), policy, n=4, max_tokens=150)
        running["pushes in mid-batch", version] = asyncio.create_task(batch)
        policies.append(policy)
        if version < PUSHES:
            policy = await server.push(*adapters[version + 1])
    samples = {case: await task for case, task in running.items()}

    # A kernel takes longest on rows whose neighbours are all on other versions.
    turns = list(enumerate(policies)) * prompts
    singles = (
        draw(asked(1, 50, 20 + at), own, max_tokens=300) for at, (_, own) in enumerate(turns)
    )
    for (version, _), drawn in zip(turns, await asyncio.gather(*singles), strict=True):
        samples.setdefault(("versions side by side", version), []).extend(drawn)

    long = asked(prompts // 4, 3000, 10)
    # The last prompt is prefilled beside the others' running samples.
    samples["long shared prompts", PUSHES] = await draw(long, policy, n=16, max_tokens=200)
    chance = random.Random(0)
    thinning = [(ids, {"max_tokens": chance.randint(1, 500)}) for ids, _ in long * 12]
    samples["groups that thin out", PUSHES] = await draw(thinning, policy)
    # A seed's second run repeats its first for a while, so it has right drafts. Others have wrong.
    for run in range(3):
        seeded = [
            (ids, {"seed": at + 99 * run * (at % 6 == 0)}) for at, (ids, _) in enumerate(long * 6)
        ]
        drawn = await draw(seeded, policy, max_tokens=100)
        samples.setdefault(("right and wrong drafts", PUSHES), []).extend(drawn)
    narrow = {"allowed_token_ids": list(range(NARROW_IDS)), "n": 8, "max_tokens": 100}
    samples[NARROW, PUSHES] = await draw(asked(prompts, 50, 12), policy, **narrow)
    turns = asked(prompts, 600, 13)
    for _ in range(3):
        drawn = await draw(turns, policy, max_tokens=90)
        samples.setdefault(("later turns", PUSHES), []).extend(drawn)
        turns = [(prompt + tokens + prompt[:150], {}) for prompt, tokens, _ in drawn]
    before = server.metric("num_preemptions")
    too_many = asked(prompts, 700, 11)
    samples["preemption", PUSHES] = await draw(too_many, policy, n=6, max_tokens=400)
    repeats = server.name != UNDRAFTED or await repeats_itself(server, policy)
    await asyncio.sleep(METRICS_SECONDS)
    preemptions = server.metric("num_preemptions") - before
    accepted = server.metric("spec_decode_num_accepted_tokens") - in_self_check
    return Outcome(samples, preemptions, accepted, repeats)


async def repeats_itself(server: Ours, policy: str | None) -> bool:
    async with server.client() as client:
        for seed, options in enumerate(REPEATABLE):
            prompt = models.random_prompts(1, 50 + 200 * seed, 100 + seed)
            first, second = [
                await client.rollout(prompt, seed=seed, policy=policy, cache_salt=salt, **options)
                for salt in "ab"
            ]
            if list(first) != list(second):
                return False
    return True


@torch.no_grad()
def gaps(model: Any, samples: list[Drawn], allowed: int | None = None) -> torch.Tensor:
    found = []
    for prompt, tokens, logprobs in samples:
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids, logits_to_keep=len(tokens) + 1).logits[0, :-1, :allowed]
        reference = logits.log_softmax(-1)[range(len(tokens)), tokens].cpu()
        found.append((reference - torch.tensor(logprobs)).abs())
    return torch.cat(found)


def main(
    *,
    shape: str = "small",
    jobs: int = 1,
    prompts: int = 16,
    dtype: str = "bfloat16",
    quantization: str | None = None,
    tokenizer: str = models.TOKENIZER,
    logs: Path | None = None,
) -> None:
    """`jobs` is how many servers run at once, and `prompts` how many each version gets."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        torch.manual_seed(0)
        config = models.save_model(folder / "model", shape, tokenizer).config
        settings = {"model": folder / "model", "dtype": dtype, "max_model_len": 4096}
        settings |= {"max_lora_rank": models.RANK, "max_loras": 8}
        engine = models.shared_engine_arguments(KV_CACHE_GIB[shape], quantization)
        engine |= {"max_num_seqs": 128} if shape == "small-hybrid" else {}  # The peer needs it.
        # Not in the threads: making one changes torch's default dtype for a while.
        adapters = [models.random_adapter(config, version) for version in range(PUSHES + 1)]
        arms = list(ARMS if shape == "small" else (PEER, OURS))

        def run(name: str) -> Outcome:
            kind, own = ARMS[name]
            with closing(kind(name, logs or folder, settings | own, engine)) as server:
                server.wait_until_ready()
                return asyncio.run(generate(server, adapters, prompts))

        with ThreadPoolExecutor(jobs) as pool:
            outcomes = dict(zip(arms, pool.map(run, arms), strict=True))
        base = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)

    base.to("cuda" if torch.cuda.is_available() else "cpu")
    reference = get_peft_model(base, LoraConfig(**adapters[0][1])).eval()
    found: dict[str, dict[str, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
    for version in range(PUSHES + 1):
        if version:  # Until then B is zero, which is the base model.
            set_peft_model_state_dict(reference, adapters[version][0])
        for arm, outcome in outcomes.items():
            for (case, own), samples in outcome.samples.items():
                if own == version:
                    allowed = NARROW_IDS if case == NARROW else None
                    found[case][arm].append(gaps(reference, samples, allowed))
    wrong = gaps(reference, outcomes[OURS].samples["pushes in mid-batch", PUSHES - 1])

    print(f"{models.device_name()}: |logprob - PEFT in float32|")
    print(f"control, the wrong version: mean {wrong.mean():.3f}")
    passed = True
    for case, arms in found.items():
        print(case)
        for arm, parts in arms.items():
            gap = torch.cat(parts)
            spread = f"99% {gap.quantile(0.99):.4f}  max {gap.max():.4f}"
            print(f"  {arm:24} {len(gap):6} tokens  mean {gap.mean():.5f}  {spread}")
            passed &= bool(gap.mean() <= (peer := torch.cat(arms[PEER])).mean() * NOISE)
            passed &= bool(gap.max() <= peer.max() * NOISE_OF_LARGEST)
    for arm, (_, preemptions, accepted, repeats) in outcomes.items():
        seeds = "" if repeats else "; a seed differs"
        print(f"{arm}: {preemptions:.0f} preemptions, {accepted:.0f} drafts accepted{seeds}")
        passed &= preemptions > 0 and repeats
        passed &= (accepted > 0) == (arm not in (PEER, UNDRAFTED) and shape != "small-hybrid")
    if not passed:
        sys.exit("FAILED")


if __name__ == "__main__":
    cyclopts.run(main)
