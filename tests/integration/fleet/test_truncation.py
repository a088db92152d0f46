"""Masks and untruncated logprobs, and adapters on the head and the embedding."""

import httpx
import pytest
import torch

import rollserve
from tests.support.models import (
    TOLERANCE,
    assert_exact,
    assert_scored,
    logits_for,
    pick,
    with_adapter,
)
from tests.support.service import relay, wait_for

BOTH = {"return_sampling_mask": True, "return_untruncated_logprobs": True, "ignore_eos": True}


def ratios(model, prompt, sample, temperature):
    """The trainer's importance ratios on its own policy, with the mask and without."""
    ids = sample["token_ids"]
    logits = logits_for(model, prompt, ids) / temperature
    masked = torch.full_like(logits, -torch.inf)
    for row, kept in zip(range(len(ids)), sample["sampling_mask"], strict=True):
        masked[row, kept] = logits[row, kept]
    with_mask = pick(masked, ids) - torch.tensor(sample["logprobs"])
    return torch.cat(
        [with_mask, pick(logits, ids) - torch.tensor(sample["untruncated_logprobs"])]
    ).exp()


@pytest.mark.parametrize("cut", [{"top_p": 0.9}, {"top_k": 3, "min_p": 0.2, "stop": "e"}])
def test_the_on_policy_ratio_is_one(each_client, base, name, cut):
    each_client.push(name, model := with_adapter(base, seed=1))
    prompts = [[5, 6], {"token_ids": [7], "sampling": dict.fromkeys(BOTH, False)}]
    asked, plain = each_client.rollout(
        prompts, policy=name, n=3, max_tokens=40, temperature=0.8, **BOTH, **cut
    )
    for sample in asked.samples:
        assert (ratios(model, [5, 6], dict(sample), 0.8) - 1).abs().max() < TOLERANCE
        assert sum(sample.untruncated_logprobs) < sum(sample.logprobs) - 0.01
    assert {(each.sampling_mask, each.untruncated_logprobs) for each in plain.samples} == {
        (None, None)
    }


def test_they_hold_across_a_pause_that_keeps(service, client, base, pool):
    before = service.generated()
    with service.slowed():
        running = pool.submit(client.rollout, [[5]], n=2, max_tokens=600, top_k=9, **BOTH)
        wait_for(lambda: service.generated() > before)
        client.pause("keep")
        client.resume()
    for sample in running.result()[0].samples:
        assert (ratios(base, [5], dict(sample), 1) - 1).abs().max() < TOLERANCE


def test_the_relay_gives_trl_its_masks(service, base, tmp_path):
    with relay(service, tmp_path) as url, httpx.Client(base_url=url, trust_env=False) as trainer:
        assert "/inference/v1/generate" in trainer.get("/openapi.json").json()["paths"]
        assert trainer.get("/server_info").json()["vllm_config"]["model_config"][
            "return_sampling_mask"
        ]
        body = {
            "token_ids": [5],
            "sampling_params": {"top_k": 4, "max_tokens": 3, "ignore_eos": True},
        }
        (choice,) = trainer.post("/inference/v1/generate", json=body).json()["choices"]
    likeliest = logits_for(base, [5], choice["token_ids"]).topk(4).indices.sort().values
    assert choice["sampling_mask"] == likeliest.tolist()


def test_routing_is_refused_where_it_is_not_captured(client):
    with pytest.raises(rollserve.BadRequestError, match="enable_return_routed_experts"):
        client.rollout([[5]], return_routed_experts=True)


def test_heads_and_embeddings_share_a_batch_with_other_versions(client, base, name, pool, tmp_path):
    both = with_adapter(base, seed=1, target_modules=["lm_head", "embed_tokens", "q_proj"])
    head = with_adapter(base, seed=2, target_modules=["lm_head"], r=3)
    both.save_pretrained(tmp_path)
    models = {client.push(name, tmp_path): both, client.push(name, head): head, 0: base}

    def check(version):
        policy = f"{name}@{version}" if version else None
        assert_exact(
            models[version], client.rollout([[5, 6]] * 2, policy=policy, max_tokens=30), version
        )
        for score in client.score([list(range(3, 60))] * 2, policy=policy):
            assert_scored(models[version], score.token_ids, score.logprobs)

    list(pool.map(check, [*models] * 2))
    assert (logits_for(head, [5], [6]) - logits_for(base, [5], [6])).abs().max() > 0.05
