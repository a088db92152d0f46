"""The main job from end to end: a trained model learns the demo's task through `rollserve serve`.

    python -m benchmarks.learning

It fails unless the reward rises, and logprobs are as near to PEFT's as those of `vllm serve`, both
for the base model and for the adapter that was learned. It also gives what drafts gain.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import mean

import cyclopts
import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollserve
from benchmarks import models
from benchmarks.agreement import METRICS_SECONDS, NOISE, gaps
from benchmarks.figures import OURS, PEER
from benchmarks.servers import Ours, Prompt, Stock
from examples import grpo

_LEAST_GAIN = 0.3
_TOPICS = ("rivers", "chess", "bread", "the moon", "prime numbers", "owls", "trains", "jazz")
_ESSAYS = [f"Tell me about {each}." for each in _TOPICS]
_SUMS = [
    f"A baker sells {3 + day} loaves an hour for {2 + day % 4} dollars each. What does she earn in "
    f"{5 + day} hours? Work it out step by step."
    for day in range(8)
]


def tokens_a_step(server: Ours, prompts: list[Prompt], n: int) -> float:
    """For a sample, with one group at a time at temperature 1."""

    def accepted() -> float:
        time.sleep(METRICS_SECONDS)
        return server.metric("spec_decode_num_accepted_tokens")

    before, tokens = accepted(), 0
    for prompt in prompts:
        group = asyncio.run(server.draw([prompt], None, n=n, max_tokens=384))
        tokens += sum(len(ids) for _, ids, _ in group)
    return tokens / (tokens - (accepted() - before))


def main(*, model: str = models.TOKENIZER, samples: int = 16, logs: Path | None = None) -> None:
    """`samples` is how many each of eight prompts gets, when logprobs are compared."""
    settings = {"model": model, "dtype": "bfloat16", "max_model_len": 512, "max_lora_rank": 8}
    engine = models.shared_engine_arguments(2)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours, peer = servers = [
            stack.enter_context(closing(kind(name, logs or folder, settings, engine)))
            for kind, name in ((Ours, OURS), (Stock, PEER))
        ]
        for server in servers:
            server.wait_until_ready()
        with rollserve.Client(ours.url, admin_key=ours.key) as client:
            rewards = grpo.train(client)
            client.pull(grpo.POLICY, folder / "adapter")
        base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        trained = PeftModel.from_pretrained(base, folder / "adapter").eval()
        trained.to("cuda" if torch.cuda.is_available() else "cpu")
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
        on_peer = asyncio.run(peer.push(get_peft_model_state_dict(trained), config))

        chat = AutoTokenizer.from_pretrained(model).apply_chat_template
        essays, sums = (
            [
                (
                    chat([{"role": "user", "content": each}], add_generation_prompt=True).input_ids,
                    {},
                )
                for each in texts
            ]
            for texts in (_ESSAYS, _SUMS)
        )
        for kind, prompts in {"open questions": essays, "arithmetic": sums}.items():
            print(f"with drafts, {kind}: {tokens_a_step(ours, prompts, samples):.2f} tokens a step")

        def gap(server: Ours | Stock, policy: str | None) -> float:
            drawn = server.draw(essays, policy, n=samples, max_tokens=128, ignore_eos=True)
            return float(gaps(trained, asyncio.run(drawn)).mean())

        found = {"the learned adapter": (gap(ours, grpo.POLICY), gap(peer, on_peer))}
        with trained.disable_adapter():
            found["the base model"] = gap(ours, None), gap(peer, None)
    first, last = mean(rewards[:3]), mean(rewards[-3:])
    print(f"{models.device_name()}: the reward went from {first:.2f} to {last:.2f}")
    for case, (own, theirs) in found.items():
        print(f"mean |logprob - PEFT| with {case}: {OURS} {own:.4f}, {PEER} {theirs:.4f}")
    if last < first + _LEAST_GAIN or any(own > theirs * NOISE for own, theirs in found.values()):
        sys.exit("FAILED")


if __name__ == "__main__":
    cyclopts.run(main)
