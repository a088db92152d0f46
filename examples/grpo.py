"""GRPO with PEFT against a running rollserve: teach a model to answer with digits.

    rollserve serve --model HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 256
    python examples/grpo.py

Each step prints the reward, and the gap between the trainer's and the sampler's logprobs.
"""

import random
from statistics import mean

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollserve

POLICY = "digits"
STEPS = 14
PROMPTS_PER_STEP = 2
SAMPLES_PER_PROMPT = 8
MAX_TOKENS = 8


def logprobs_of(model: torch.nn.Module, group: rollserve.Group) -> torch.Tensor:
    """The trainer's logprobs for the very ids that were sampled: one row for each sample."""
    sampled = torch.tensor([sample.token_ids for sample in group.samples], device=model.device)
    prompt = torch.tensor(group.prompt_token_ids, device=model.device).expand(len(sampled), -1)
    logits = model(torch.cat([prompt, sampled[:, :-1]], 1), logits_to_keep=sampled.shape[1]).logits
    return logits.log_softmax(-1).gather(-1, sampled[..., None])[..., 0]


def train(client: rollserve.Client) -> list[float]:
    torch.manual_seed(0)
    random.seed(0)
    served = client.status()
    tokenizer = AutoTokenizer.from_pretrained(served.model, revision=served.revision)
    model = AutoModelForCausalLM.from_pretrained(
        served.model, revision=served.revision, dtype=torch.float32
    )
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    def reward(sample: rollserve.Sample) -> float:
        return mean(tokenizer.decode([token]).strip().isdigit() for token in sample.token_ids)

    history = []
    for step in range(1, STEPS + 1):
        version = client.push(POLICY, model, metadata={"step": step})
        prompts = [
            [{"role": "user", "content": f"List some numbers, starting from {start}."}]
            for start in random.sample(range(1, 100), PROMPTS_PER_STEP)
        ]
        # Samples of one length need no padding, which keeps this example short.
        groups = client.rollout(
            prompts,
            policy=POLICY,
            n=SAMPLES_PER_PROMPT,
            max_tokens=MAX_TOKENS,
            ignore_eos=True,
            seed=step,
        )
        rewards, own_logprobs = [], []
        for group in groups:
            scores = torch.tensor(
                [float(reward(sample)) for sample in group.samples], device=model.device
            )
            advantages = (scores - scores.mean()) / (scores.std() + 1e-4)
            sampled = torch.tensor(
                [sample.logprobs for sample in group.samples], device=model.device
            )
            trained = logprobs_of(model, group)
            ratio = (trained - sampled).exp()
            gains = torch.min(
                ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None]
            )
            (-gains.mean() / len(groups)).backward()
            rewards.append(scores.mean().item())
            own_logprobs.append(trained.detach().ravel())
        optimizer.step()
        optimizer.zero_grad()
        history.append(mean(rewards))
        drift = rollserve.drift(rollserve.pack(groups), torch.cat(own_logprobs))
        print(f"step {step:2}  version {version:2}  reward {history[-1]:.3f}  {drift}", flush=True)
    return history


def main() -> None:
    with rollserve.Client() as client:
        history = train(client)
    first, last = mean(history[:5]), mean(history[-5:])
    print(f"Mean reward: {first:.3f} over the first five steps, {last:.3f} over the last five")


if __name__ == "__main__":
    main()
