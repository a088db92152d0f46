"""An asynchronous DAPO loop: the service samples while the trainer steps. Rerun it to resume.

rollserve serve --model HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 256
python examples/async_grpo.py [STEPS] [POLICY]
"""

import asyncio
import itertools
import random
import sys
import tempfile

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import rollserve

GROUPS_PER_STEP, SAMPLES_PER_GROUP = 2, 8


def reward(sample: rollserve.Sample) -> float:
    """The share of digits in the answer, which ends where the model ends it."""
    text = "".join((sample.text or "").split())
    return sum(map(str.isdigit, text)) / max(4, len(text))


def teaches(group: rollserve.Group) -> bool:
    return len({reward(sample) for sample in group.samples}) > 1


async def load(client: rollserve.AsyncClient, policy: str) -> tuple[PeftModel, int]:
    served = await client.status()
    base = AutoModelForCausalLM.from_pretrained(
        served.model, revision=served.revision, dtype=torch.float32
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            found = await client.pull(policy, folder)
            return PeftModel.from_pretrained(base, folder, is_trainable=True), found.metadata[
                "step"
            ]
    except rollserve.NotFoundError:
        return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")), 0


def learn(model: PeftModel, optimizer: torch.optim.Optimizer, groups: list[rollserve.Group]) -> str:
    rewards = torch.tensor([[reward(sample) for sample in group.samples] for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    batch = rollserve.pack(groups, return_tensors="pt")
    sampled = batch.loss_mask[:, 1:].bool()
    logits = model(batch.input_ids[:, :-1].to(model.device)).logits[sampled]
    trained = logits.log_softmax(-1).cpu().gather(-1, batch.input_ids[:, 1:][sampled, None])[:, 0]
    ratio = (trained - batch.logprobs[:, 1:][sampled]).exp()
    weights = advantages.view(-1, 1).expand_as(sampled)[sampled]
    (-torch.min(ratio * weights, ratio.clamp(0.8, 1.28) * weights).mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return f"reward {rewards.mean():.3f}  {rollserve.drift(batch, trained)}"


async def train(steps: int, policy: str) -> None:
    async with rollserve.AsyncClient() as client:
        model, done = await load(client, policy)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        starts = (random.randrange(100) for _ in itertools.count())
        prompts = (
            [{"role": "user", "content": f"List some numbers, starting from {start}."}]
            for start in starts
        )
        version = await client.push(policy, model, metadata={"step": done})
        async with rollserve.RolloutPool(
            client,
            prompts,
            policy=policy,
            n=SAMPLES_PER_GROUP,
            max_tokens=12,
            in_flight=GROUPS_PER_STEP,
            max_staleness=1,
            keep=teaches,
        ) as pool:
            for step in range(done + 1, steps + 1):
                groups = await pool.take(GROUPS_PER_STEP, version=version)
                figures = await asyncio.to_thread(learn, model, optimizer, groups)
                version = await client.push(policy, model, metadata={"step": step})
                print(f"step {step:2}  {figures}  dropped {pool.dropped}", flush=True)


if __name__ == "__main__":
    steps, policy = [*sys.argv[1:], *["12", "async-digits"][len(sys.argv) - 1 :]]
    asyncio.run(train(int(steps), policy))
