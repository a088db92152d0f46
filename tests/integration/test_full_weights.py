"""Full weights and speculation on real vLLM. The reference is transformers on the same weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rollserve
from rollserve.cli.commands import Common
from rollserve.cli.verify import verify
from tests.support import full_models
from tests.support.full_models import FIRST_DRAFT_TOKEN, always_first, padded, trained
from tests.support.models import (
    TOLERANCE,
    assert_exact,
    assert_exact_by_span,
    logits_for,
    pick,
    with_adapter,
)
from tests.support.service import Service, wait_for

pytestmark = pytest.mark.long

# Long enough for the prefix cache.
PROMPT = [5, 6, 7] * 100
FEW_TOKENS = [FIRST_DRAFT_TOKEN, FIRST_DRAFT_TOKEN + 1]


def draw(client, count=1, **options):
    options = {"policy": "p", "max_tokens": 8, "ignore_eos": True} | options
    return client.rollout([[index, *PROMPT] for index in range(count)], **options)


def wait_until_all_hold(service, version, count):
    def held():
        replicas = service.status().replicas
        return [each.loaded_versions for each in replicas] == [[version]] * count and replicas

    return wait_for(held)


def assert_each_is_exact(service, client, model, version, count):
    before = wait_until_all_hold(service, f"p@{version}", count)
    for _ in range(2):
        assert_exact(model, draw(client, 4, n=16, max_tokens=3), version)
    for then, now in zip(before, service.wait_until_idle().replicas, strict=True):
        assert now.generated_tokens > then.generated_tokens


def settled_metrics(service):
    service.wait_until_idle()
    return service.metrics()


def assert_exact_under_speculation(client, model):
    """With two tokens allowed, many proposals are taken and many are not."""
    for temperature in (0.6, 1.5):
        options = {"allowed_token_ids": FEW_TOKENS, "temperature": temperature, "logprobs": 2}
        (group,) = draw(client, n=4, max_tokens=40, **options)
        for sample in group.samples:
            logits = logits_for(model, group.prompt_token_ids, sample.token_ids)[:, FEW_TOKENS]
            own = pick(logits / temperature, [FEW_TOKENS.index(each) for each in sample.token_ids])
            assert (own - torch.tensor(sample.logprobs)).abs().max() < TOLERANCE
            assert len(sample.top_logprobs) == len(sample.token_ids) == 40
    (group,) = draw(client, temperature=0, max_tokens=40)
    tokens = group.samples[0].token_ids
    assert logits_for(model, group.prompt_token_ids, tokens).argmax(-1).tolist() == tokens


def test_three_pushes_to_a_tied_model_with_a_draft(tmp_path, capsys):
    models = [base := full_models.save_base(tmp_path / "model", tied=True)]
    models += [trained(base, seed) for seed in (1, 2, 3)]
    models[2].save_pretrained(tmp_path / "shards", max_shard_size="2MB")
    draft, config = full_models.save_draft(tmp_path / "draft")
    flags = ["--full-weights", "--speculative-config", json.dumps(config)]
    with (
        Service(tmp_path / "model", tmp_path / "store", *flags, altered="slowable") as service,
        service.wait_until_ready().client() as client,
        service.client("grpc") as other,
        ThreadPoolExecutor(2) as pool,
    ):
        assert_exact(base, draw(client, policy=None), 0)
        client.push("p", models[1])
        assert_exact(models[1], draw(client), 1)

        before = service.wait_until_idle().replicas[0].generated_tokens
        with service.slowed():
            finishing = pool.submit(draw, client, max_tokens=200)
            switching = pool.submit(draw, client, max_tokens=600, on_update="switch")
            wait_for(lambda: service.generated() > before + 2)
            other.push("p", tmp_path / "shards")
        assert_exact(models[2], draw(other), 2)
        assert_exact(models[1], finishing.result(), 1)
        (group,) = switching.result()
        assert [span.version for span in group.samples[0].versions] == [1, 2]
        assert_exact_by_span(models, group)
        verify(tmp_path / "shards", policy="p", common=Common(service.url))
        assert "Passed" in capsys.readouterr().out

        def forced():
            draw(client, allowed_token_ids=[FIRST_DRAFT_TOKEN], max_tokens=21)

        assert full_models.accepted_share(lambda: settled_metrics(service), forced) < 0.5
        tensors = padded(models[3].state_dict(), embed_tokens=62, lm_head=62)
        client.push("p", tensors, draft=padded(always_first(draft), embed_tokens=62, lm_head=28))
        assert_exact(models[3], draw(client), 3)
        assert full_models.accepted_share(lambda: settled_metrics(service), forced) == 1
        assert_exact_under_speculation(client, models[3])

        with pytest.raises(rollserve.BadRequestError, match="min_p"):
            draw(client, min_p=0.1)
        with pytest.raises(rollserve.ExpiredError):
            draw(client, policy="p@2")
        tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
        with pytest.raises(rollserve.BadRequestError, match=r"model\.norm\.weight' holds NaN"):
            client.push("p", tensors)
        assert client.policy("p").version == 3


def test_adapters_are_exact_under_speculation(base, model_folder, tmp_path):
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    flags = ["--speculative-config", json.dumps(config)]
    with (
        Service(model_folder, tmp_path / "store", *flags) as service,
        service.wait_until_ready().client() as client,
    ):
        client.push("p", model := with_adapter(base, seed=1))
        assert (
            0.1
            < full_models.accepted_share(
                lambda: settled_metrics(service),
                lambda: assert_exact_under_speculation(client, model),
            )
            < 1
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_late_and_replaced_replicas_catch_up(tmp_path, ranks):
    base = full_models.save_base(tmp_path / "model", tied=ranks == 2)
    flags = ["--full-weights", "--tensor-parallel-size", ranks, "--max-replicas", 2]
    flags += ["--sequences-per-replica", 1000]
    with (
        Service(tmp_path / "model", tmp_path / "store", *flags, altered="dying") as service,
        service.wait_until_ready().client() as client,
    ):
        client.push("p", model := trained(base, seed=1))
        assert_each_is_exact(service, client, model, 1, count=1)
        client.reserve(2)
        assert_each_is_exact(service, client, model, 1, count=2)
        client.push("p", model := trained(base, seed=2))
        assert_each_is_exact(service, client, model, 2, count=2)

        before = {each.id for each in service.status().replicas}
        (service.folder / "die").touch()
        client.push("p", model := trained(base, seed=3))
        assert_exact(model, draw(client, 4), 3)
        assert len(before - {each.id for each in wait_until_all_hold(service, "p@3", 2)}) == 1
        assert_each_is_exact(service, client, model, 3, count=2)
