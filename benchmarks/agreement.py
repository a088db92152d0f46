"""How closely logprobs agree with PEFT in bfloat16, for rollserve and for stock `vllm serve`.

    python -m benchmarks.agreement

Only a GPU schedules asynchronously, so this covers what the tests on a CPU cannot. It fails if
rollserve strays further from PEFT than stock vLLM does, or if the tuned path changes a result.
"""

import asyncio
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import cyclopts
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import Qwen2ForCausalLM

from benchmarks import models
from benchmarks.servers import Drawn, Ours, Stock
from rollserve.engine.kernels import lora_tiles

# These two get LoRA kernels that repeat themselves, so their replies can be compared.
IN_ORDER = TUNED, UNTUNED = "tuned in order", "untuned in order"
ARMS: dict[str, tuple[type[Ours | Stock], dict[str, Any]]] = {
    "vllm serve": (Stock, {}),
    "tuned": (Ours, {}),
    TUNED: (Ours, {}),
    UNTUNED: (Ours, {"tuned": False}),
    "tuned synchronous": (Ours, {"async_scheduling": False, "max_model_len": "auto"}),
}
PUSHES = 3
# Each arm draws other samples, so equal engines differ by sampling noise.
NOISE = 1.1
# One sample at a time, since in bfloat16 the batch changes the last bits.
REPEATABLE = [
    {"max_tokens": 100, "logprobs": 5, "prompt_logprobs": 2},
    {"max_tokens": 300, "stop": ["ing", "the"], "min_tokens": 40},
    {"max_tokens": 70, "temperature": 0.7, "top_k": 3, "logprobs": 8, "presence_penalty": 0.5},
    {"max_tokens": 70, "structured_outputs": {"regex": "[a-z]{150}"}},
]
# As a control, an engine is also held against itself.
REPEATS = [("base", "a"), ("adapter", "a"), ("adapter", "b")]


async def sample(server: Ours | Stock, config: Any, prompts: int) -> tuple[list[Any], list[Any]]:
    """Draws on the base model and on each version, with every push landing in a running batch."""
    batches, policy = [], None
    for version in range(PUSHES + 1):
        batch = [(ids, {}) for ids in models.random_prompts(prompts, 200, version)]
        batches.append(asyncio.create_task(server.draw(batch, policy, n=4, max_tokens=150)))
        if version < PUSHES:
            policy = await server.push(*models.random_adapter(config, version + 1))
    drawn = await asyncio.gather(*batches)
    repeated = []
    if isinstance(server, Ours):
        async with server.client() as client:
            for seed, options in enumerate(REPEATABLE):
                # The last prompt is long enough for a fused layer to be expanded in parts.
                prompt = models.random_prompts(1, 50 + 200 * seed, 100 + seed)
                for asked, salt in REPEATS:
                    own = {"policy": policy if asked == "adapter" else None, "cache_salt": salt}
                    repeated += await client.rollout(prompt, seed=seed, **own, **options)
    return drawn, repeated


@torch.no_grad()
def gaps(model: Any, samples: list[Drawn]) -> torch.Tensor:
    found = []
    for prompt, tokens, logprobs in samples:
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids).logits[0, len(prompt) - 1 : -1]
        reference = logits.log_softmax(-1)[range(len(tokens)), tokens].cpu()
        found.append((reference - torch.tensor(logprobs)).abs())
    return torch.cat(found)


def main(
    *, jobs: int = 1, prompts: int = 16, tokenizer: str = models.TOKENIZER, logs: Path | None = None
) -> None:
    """`jobs` is how many servers run at once, and `prompts` how many each version gets."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        config = models.save_config(folder / "model", models.SMALL, tokenizer)
        lora_tiles.write_tables(folder, models.device_name(), in_order=True)
        torch.manual_seed(0)
        base = Qwen2ForCausalLM(config).bfloat16()
        base.save_pretrained(folder / "model")
        settings = {"model": folder / "model", "dtype": "bfloat16", "max_model_len": 4096}
        settings |= {"max_lora_rank": models.RANK, "max_loras": 8}
        engine = models.shared_engine_arguments(1)

        def run(name: str) -> tuple[list[Any], list[Any]]:
            kind, own = ARMS[name]
            tiles = {lora_tiles.FOLDER_VARIABLE: str(folder)} if name in IN_ORDER else {}
            with closing(kind(name, logs or folder, settings | own, engine, **tiles)) as server:
                server.wait_until_ready()
                return asyncio.run(sample(server, config, prompts))

        with ThreadPoolExecutor(jobs) as pool:
            results = dict(zip(ARMS, pool.map(run, ARMS), strict=True))
        base = Qwen2ForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)

    base.to("cuda" if torch.cuda.is_available() else "cpu")
    reference = get_peft_model(base, LoraConfig(**models.random_adapter(config, 0)[1])).eval()
    found: dict[str, list[torch.Tensor]] = {name: [] for name in ARMS}
    for version in range(PUSHES + 1):
        if version:  # Until then B is zero, which is the base model.
            set_peft_model_state_dict(reference, models.random_adapter(config, version)[0])
        for name, (drawn, _) in results.items():
            found[name].append(gaps(reference, drawn[version]))
    found["control: the wrong version"] = [gaps(reference, results["tuned"][0][PUSHES - 1])]

    print(f"{models.device_name()}: |logprob - PEFT in float32|")
    joined = {name: torch.cat(parts) for name, parts in found.items()}
    for name, gap in joined.items():
        spread = f"99% {gap.quantile(0.99):.4f}  max {gap.max():.4f}"
        print(f"  {name:28} {len(gap):6} tokens  mean {gap.mean():.5f}  {spread}")
    tuned, untuned = results[TUNED][1], results[UNTUNED][1]
    step = len(REPEATS)
    pairs = {
        "base model, tuned against untuned": (tuned[0::step], untuned[0::step]),
        "adapter, tuned against untuned": (tuned[1::step], untuned[1::step]),
        "control: adapter, untuned against itself": (untuned[2::step], untuned[1::step]),
    }
    print("Which seeded requests give identical replies")
    for name, pair in pairs.items():
        print(f"  {name:42} {[a == b for a, b in zip(*pair, strict=True)]}")
    if any(a != b for a, b in list(pairs.values())[:2]) or any(
        joined[arm].mean() > joined["vllm serve"].mean() * NOISE for arm in ARMS
    ):
        sys.exit("FAILED")


if __name__ == "__main__":
    cyclopts.run(main)
