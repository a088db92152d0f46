import json

import grpc
import pytest
import torch

from rollserve import keys
from rollserve.proto import rollserve_pb2 as pb
from tests.support.models import (
    EOS,
    SECOND_EOS,
    TOLERANCE,
    VOCAB,
    assert_exact,
    gap,
    logits_for,
    pick,
    with_adapter,
)

PROMPTS = [[5 + index, 9, 77, 300, 41] for index in range(8)]
LONG = {"max_tokens": 40, "ignore_eos": True}


def tokens_by_replica(service):
    return [replica.generated_tokens for replica in service.wait_until_idle().replicas]


def test_one_unseeded_prompt_draws_different_samples_on_fresh_replicas(first_draw):
    (one, other), replicas = first_draw
    assert [replica.generated_tokens for replica in replicas] == [12, 12]
    assert one.samples[0].token_ids != other.samples[0].token_ids


def test_the_base_model_and_three_pushes_match_peft_on_both_replicas(
    service, each_client, base, name
):
    model = base
    for version in range(4):
        if version:
            before, model = model, with_adapter(base, seed=version)
            assert each_client.push(name, model, metadata={"step": version * 10}) == version
        counts = tokens_by_replica(service)
        groups = each_client.rollout(PROMPTS * 2, policy=name if version else None, **LONG)
        assert_exact(model, groups, version)
        assert tokens_by_replica(service) == [count + 8 * LONG["max_tokens"] for count in counts]
        if version:
            assert groups.metadata == {version: {"step": version * 10}}
            assert gap(before, groups[0]) > 100 * TOLERANCE


def test_a_cached_prompt_is_not_reused_across_versions(client, base, name):
    prompt = [3 + index for index in range(300)]
    for version in (1, 2):
        model = with_adapter(base, seed=version)
        client.push(name, model)
        for _ in range(2):
            assert_exact(model, client.rollout([prompt] * 4, policy=name, max_tokens=4), version)


def test_policies_and_older_versions_are_served_side_by_side(client, base, name):
    first, second, other = (with_adapter(base, seed) for seed in (1, 2, 3))
    client.push(name, first)
    client.push(name, second)
    client.push(f"{name}-other", other)
    assert_exact(first, client.rollout(PROMPTS[:2], policy=f"{name}@1", max_tokens=4), 1)
    assert_exact(other, client.rollout(PROMPTS[:2], policy=f"{name}-other", max_tokens=4), 1)
    assert_exact(second, client.rollout(PROMPTS[:2], policy=name, max_tokens=4), 2)


def test_every_route_applies_the_adapter(service, client, http, base, name):
    model = with_adapter(base, seed=4)
    client.push(name, model)
    sampling = {"seed": 1, "max_tokens": 8}
    body = {"policy": name, "prompts": [{"token_ids": PROMPTS[0]}], "sampling": sampling}
    groups = client.rollout(PROMPTS[:1], policy=name, **sampling)
    assert_exact(model, groups, 1)
    expected = groups[0].samples[0]

    samples = [http.post("/v1/rollouts", json=body).json()["groups"][0]["samples"][0]]
    events = http.post("/v1/rollouts", json=body | {"stream": True}).text.split("\n\n")
    assert [event.partition("\n")[0] for event in events] == [
        "event: start",
        "event: group",
        "event: done",
        "",
    ]
    samples.append(json.loads(events[1].partition("data: ")[2])["samples"][0])
    with service.client("grpc") as streaming:
        samples.append(streaming.rollout(PROMPTS[:1], policy=name, **sampling)[0].samples[0].wire())
    with grpc.insecure_channel(service.grpc_address) as channel:
        unary = channel.unary_unary(
            "/rollserve.v1.Rollouts/Rollout",
            pb.RolloutRequest.SerializeToString,
            pb.RolloutResult.FromString,
        )
        reply = unary(
            pb.RolloutRequest(**body),
            metadata=[("authorization", f"Bearer {keys.find('api_key')}")],
        )
    (drawn,) = reply.groups[0].samples
    versions = [
        {"version": span.version, "start": span.start, "end": span.end} for span in drawn.versions
    ]
    samples.append(
        {"token_ids": list(drawn.token_ids), "logprobs": list(drawn.logprobs), "versions": versions}
    )

    for sample in samples:
        assert sample["token_ids"] == expected.token_ids
        assert sample["logprobs"] == pytest.approx(expected.logprobs, abs=1e-5)
        assert sample["versions"] == [{"version": 1, "start": 0, "end": len(expected.token_ids)}]


def test_logprobs_follow_the_temperature(client, base):
    (group,) = client.rollout(PROMPTS[:1], n=2, temperature=0.6, **LONG)
    assert gap(base, group, temperature=0.6) < TOLERANCE
    assert gap(base, group) > 0.1


def test_greedy_samples_have_the_unscaled_logprob(client, base):
    (group,) = client.rollout(PROMPTS[:1], n=2, temperature=0, **LONG)
    assert_exact(base, [group], 0)
    tokens = group.samples[0].token_ids
    assert (
        logits_for(base, PROMPTS[0], tokens).argmax(-1).tolist()
        == tokens
        == group.samples[1].token_ids
    )


def test_top_k_of_one_gives_logprob_zero_and_valid_json(http):
    sampling = {"top_k": 1, "logprobs": 3, "max_tokens": 5, "ignore_eos": True}
    reply = http.post("/v1/rollouts", json={"prompts": [{"token_ids": [5]}], "sampling": sampling})
    (sample,) = json.loads(reply.text, parse_constant=pytest.fail)["groups"][0]["samples"]
    assert sample["logprobs"] == [0] * 5
    assert sample["top_logprobs"] == [
        {"token_ids": [token], "logprobs": [0]} for token in sample["token_ids"]
    ]


def _keep_top_k(logits, _):
    return logits.masked_fill(logits < logits.topk(5).values[-1], -torch.inf)


def _keep_top_p(logits, _):
    probabilities = logits.softmax(-1)
    above = torch.stack([probabilities[probabilities > p].sum() for p in probabilities])
    return logits.masked_fill(above >= 0.5, -torch.inf)


def _keep_min_p(logits, _):
    probabilities = logits.softmax(-1)
    return logits.masked_fill(probabilities < 0.2 * probabilities.max(), -torch.inf)


def _penalize(logits, drawn):
    counts = torch.bincount(torch.tensor(drawn, dtype=torch.long), minlength=len(logits))
    return logits - 0.7 * counts + 2.0 * (counts > 0)


def _penalize_repetition(logits, drawn):
    seen = list({*PROMPTS[0], *drawn})
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.5, logits[seen] * 1.5)
    return logits


def _bias(logits, _):
    logits[[10, 11]] += torch.tensor([4.0, -3.0])
    return logits


def _bias_and_hold_off_stops(logits, drawn):
    if len(drawn) < 9:
        logits[[EOS, SECOND_EOS, *range(99, VOCAB)]] = -torch.inf
    return _bias(logits, drawn)


def _allow(logits, _):
    return logits.masked_fill(
        ~torch.isin(torch.arange(len(logits)), torch.tensor([20, 21, 22])), -torch.inf
    )


@pytest.mark.parametrize(
    ("options", "process"),
    [
        ({"top_k": 5}, _keep_top_k),
        ({"top_p": 0.5}, _keep_top_p),
        ({"min_p": 0.2}, _keep_min_p),
        ({"frequency_penalty": 0.7, "presence_penalty": -2.0}, _penalize),
        ({"repetition_penalty": 1.5}, _penalize_repetition),
        ({"logit_bias": {10: 4.0, 11: -3.0}}, _bias),
        ({"allowed_token_ids": [20, 21, 22]}, _allow),
        # Lists for which vLLM's worker has no room.
        ({"allowed_token_ids": [20, 21, 22] * 400}, _allow),
        (
            {"stop_token_ids": [*range(99, VOCAB)], "min_tokens": 9, "logit_bias": {10: 4, 11: -3}},
            _bias_and_hold_off_stops,
        ),
    ],
)
def test_logprobs_are_those_of_the_distribution_drawn_from(each_client, base, options, process):
    (sample,) = each_client.rollout(PROMPTS[:1], seed=5, **LONG, **options)[0].samples
    tokens = sample.token_ids
    rows = logits_for(base, PROMPTS[0], tokens).clone()
    processed = torch.stack([process(row, tokens[:place]) for place, row in enumerate(rows)])
    assert sample.logprobs == pytest.approx(pick(processed, tokens).tolist(), abs=TOLERANCE)


def assert_likeliest(tops, logits, count):
    expected = logits.log_softmax(-1).topk(count)
    assert [top.token_ids for top in tops] == expected.indices.tolist()
    assert (torch.tensor([top.logprobs for top in tops]) - expected.values).abs().max() < TOLERANCE


def test_top_and_prompt_logprobs_match_peft_in_a_mixed_batch(each_client, base, name):
    model = with_adapter(base, seed=5)
    each_client.push(name, model)
    prompt = list(range(10, 160))
    counts = [0, 1, 7, 20]
    prompts = [
        {"token_ids": prompt, "sampling": {"logprobs": count, "prompt_logprobs": count}}
        for count in counts
    ]
    groups = each_client.rollout(prompts, policy=name, n=2, seed=2, **LONG)
    assert_exact(model, groups, 1)
    prompt_logits = logits_for(model, prompt[:1], prompt[1:])
    for count, group in zip(counts, groups, strict=True):
        expected = [None, *pick(prompt_logits, prompt[1:]).tolist()]
        assert group.prompt_logprobs == pytest.approx(expected, abs=TOLERANCE)
        if not count:
            assert group.prompt_top_logprobs is group.samples[0].top_logprobs is None
            continue
        assert_likeliest(group.prompt_top_logprobs[1:], prompt_logits, count)
        for sample in group.samples:
            assert_likeliest(
                sample.top_logprobs, logits_for(model, prompt, sample.token_ids), count
            )


def test_a_prompt_of_one_token_has_no_logprob(each_client):
    (group,) = each_client.rollout([[5]], prompt_logprobs=0, max_tokens=1)
    assert group.prompt_logprobs == [None]


def test_a_seeded_group_repeats_and_shares_no_stream(client):
    def draw(seed):
        unseeded = [{"token_ids": [9]}] * 4
        prompts = [{"token_ids": [7, 8], "sampling": {"seed": seed}}] * 2 + unseeded
        groups = client.rollout(prompts, n=4, max_tokens=12, ignore_eos=True)[:2]
        return [tuple(sample.token_ids) for group in groups for sample in group.samples]

    first = draw(1)
    assert draw(1) == first
    assert len({*first, *draw(2)}) == 16


def test_ids_are_never_retokenized(client, base, tokenizer):
    spelled_out = [tokenizer.encode(letter)[0] for letter in "The quick"]
    assert tokenizer.encode(tokenizer.decode(spelled_out)) != spelled_out
    (first,) = client.rollout(
        [spelled_out], max_tokens=30, allowed_token_ids=spelled_out, detokenize=True
    )
    turn = [*spelled_out, *first.samples[0].token_ids, 201]
    (second,) = client.rollout([turn], max_tokens=4, detokenize=True)
    assert set(first.samples[0].token_ids) <= set(spelled_out)
    assert second.prompt_token_ids == turn
    assert_exact(base, [second], 0)
