"""On-policy distillation: the student samples, and a teacher scores each of its tokens.

    python examples/distill.py TEACHER [STEPS] [STUDENT]

TEACHER is a policy, such as the one that grpo.py leaves. A larger teacher with the same tokenizer
would be a second service, with a client of its own.
"""

import random
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rollserve


def distill(client: rollserve.Client, teacher: str, steps: int, student: str) -> None:
    served = client.status()
    base = AutoModelForCausalLM.from_pretrained(
        served.model, revision=served.revision, dtype=torch.float32
    )
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(1, steps + 1):
        client.push(student, model)
        prompts = [
            [{"role": "user", "content": f"List some numbers, starting from {start}."}]
            for start in random.sample(range(100), 4)
        ]
        groups = client.rollout(prompts, policy=student, n=4, max_tokens=8)
        batch = rollserve.pack(groups, return_tensors="pt")
        real, sampled = batch.attention_mask.bool(), batch.loss_mask.bool()
        rows = [ids[mask] for ids, mask in zip(batch.input_ids, real, strict=True)]
        taught = torch.zeros_like(batch.logprobs)
        scores = client.score(rows, policy=teacher)
        taught[real] = torch.tensor([each or 0.0 for score in scores for each in score.logprobs])
        # Each token's share of the reverse KL divergence is its cost.
        costs = (batch.logprobs - taught)[sampled]
        logits = model(batch.input_ids[:, :-1]).logits[sampled[:, 1:]]
        trained = logits.log_softmax(-1).gather(-1, batch.input_ids[sampled, None])[:, 0]
        (trained * costs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:2}  divergence {costs.mean():.3f}", flush=True)


if __name__ == "__main__":
    teacher, steps, student = [*sys.argv[1:], *["digits", "10", "student"][len(sys.argv) - 1 :]]
    with rollserve.Client() as opened:
        distill(opened, teacher, int(steps), student)
