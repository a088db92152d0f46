"""GRPO on an agent that knows nothing of rollserve: it has only the official `openai` client.

    rollserve serve --model HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 256
    python examples/train_agent.py

Each step prints the reward, and the gap between the trainer's and the sampler's logprobs.
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import openai
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rollserve

POLICY = "counter"
STEPS = 10
EPISODES_PER_TASK = 12


def agent(base_url: str, api_key: str, start: int) -> str:
    """Collects numbers over two turns. Any program that takes a URL and a key would do."""
    messages = [{"role": "user", "content": f"List some numbers, starting from {start}."}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as api:
        first = api.chat.completions.create(model="any", messages=messages).choices[0].message
        verdict = "Go on." if any(map(str.isdigit, first.content or "")) else "Use digits."
        messages += [first, {"role": "user", "content": verdict}]
        second = api.chat.completions.create(model="any", messages=messages).choices[0].message
    return (first.content or "") + (second.content or "")


def play(client: rollserve.Client, start: int) -> rollserve.Episode:
    with client.episode(policy=POLICY, max_tokens=6, group=f"from-{start}", seed=0) as episode:
        answer = agent(episode.url, episode.key, start)
        episode.reward = sum(map(str.isdigit, answer)) / max(12, len(answer))
    return episode


def learn(model: torch.nn.Module, episodes: list[rollserve.Episode]) -> rollserve.Drift:
    """One group's gradient."""
    batch = rollserve.pack(episodes, return_tensors="pt")
    rewards = torch.tensor([episode.reward for episode in episodes])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[batch.episode_index]
    ids, mask = batch.input_ids.to(model.device), batch.loss_mask[:, 1:].bool()
    logits = model(ids[:, :-1]).logits[mask]
    trained = logits.log_softmax(-1).gather(-1, ids[:, 1:][mask][:, None])[:, 0].cpu()
    sampled = batch.logprobs[:, 1:][mask]
    weights = advantages[:, None].expand_as(mask)[mask]
    (-((trained - sampled).exp() * weights).mean()).backward()
    return rollserve.drift(batch, trained)


def main() -> None:
    torch.manual_seed(0)
    with rollserve.Client() as client, ThreadPoolExecutor(EPISODES_PER_TASK) as threads:
        served = client.status()
        model = AutoModelForCausalLM.from_pretrained(
            served.model, revision=served.revision, dtype=torch.float32
        )
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        for step in range(1, STEPS + 1):
            client.push(POLICY, model, metadata={"step": step})
            playing = [threads.submit(play, client, 7 * step) for _ in range(EPISODES_PER_TASK)]
            episodes = [each.result() for each in playing]
            drift = learn(model, episodes)
            optimizer.step()
            optimizer.zero_grad()
            reward = mean(episode.reward for episode in episodes)
            print(f"step {step:2}  reward {reward:.3f}  {drift}", flush=True)


if __name__ == "__main__":
    main()
