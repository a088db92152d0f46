"""Several callers, and batches of any size, on real engines."""

import json
import re

import pytest

import rollserve
from rollserve.core import limits
from tests.support.models import assert_exact, with_adapter
from tests.support.service import wait_for

ENDLESS = {"max_tokens": 1000, "ignore_eos": True}

pytestmark = pytest.mark.usefixtures("engines_live")


def on_replicas(service):
    return [replica.running_samples for replica in service.status().replicas]


@pytest.mark.usefixtures("slowed")
def test_a_small_request_overtakes_a_batch_inside_vllms_queue(service, client, base, name, pool):
    """Every seat is taken, and as many samples again wait in each engine, before it comes."""
    seats = json.loads((service.store / "model.json").read_text())["card"]["max_sequences"]
    client.push(name, model := with_adapter(base, seed=1))
    seated = pool.submit(client.rollout, [[5]] * 2, n=seats, request_id="seated", **ENDLESS)
    wait_for(lambda: on_replicas(service) == [seats] * 2)
    batch = pool.submit(client.rollout, [[6]] * seats, n=16, request_id="batch", **ENDLESS)
    wait_for(lambda: min(on_replicas(service)) >= 2 * seats)
    small = pool.submit(client.rollout, [[7]], policy=name, max_tokens=8, request_id="small")
    wait_for(lambda: sum(on_replicas(service)) % 2)
    listed = {each.request_id: each for each in client.rollouts()}
    assert list(listed) == ["seated", "batch", "small"]
    assert (listed["small"].policy, listed["small"].versions) == (name, [1])
    assert client.abort("seated")
    assert_exact(model, small.result(), 1)
    assert client.abort("batch")
    for rollout in (seated, batch):
        assert {each.stop_reason for group in rollout.result() for each in group.samples} == {
            "aborted"
        }


def test_a_batch_in_parts_has_the_tokens_of_the_whole(each_client, monkeypatch):
    options = {"n": 2, "max_tokens": 3, "seed": 7, "priority": -3}
    whole = each_client.rollout([[5, 6]] * 12, **options)
    monkeypatch.setattr(limits, "SAMPLES", 16)
    in_parts = each_client.rollout([[5, 6]] * 12, **options)
    tokens = [
        [[each.token_ids for each in group.samples] for group in run] for run in (whole, in_parts)
    ]
    assert tokens[0] == tokens[1]
    assert len({str(each) for each in tokens[0]}) == 12


def test_a_batch_above_max_queued_samples_is_taken_in_parts(each_client):
    each_client.pause()
    try:
        groups = each_client.rollout([[5]] * 5, n=1024, timeout_seconds=1)
    finally:
        each_client.resume()
    assert [len(group.samples) for group in groups] == [1024] * 5


def test_a_large_body_is_parsed_beside_the_ingress(each_client, base):
    prompts = [[5, 6], *[[7] * 100_000] * 11]
    first, *too_long = each_client.rollout(prompts, max_tokens=2)
    assert_exact(base, [first], 0)
    assert {group.error.code for group in too_long} == {"context_length"}


def test_a_reply_past_the_limit_is_refused_at_once(http):
    sampling = {"max_tokens": 1000, "logprobs": 20}
    body = {"prompts": [{"token_ids": [5]}] * 64, "n": 1024, "sampling": sampling}
    refusal = http.post("/v1/rollouts", json=body)
    assert (refusal.status_code, "stream it" in refusal.text) == (413, True)


def test_abandoned_uploads_are_listed_and_keep_no_push_out(each_client, http, base, name):
    begin = {"policy": name, "config": {"r": 8, "lora_alpha": 16}, "size": 100}
    for left in each_client.uploads():
        http.delete(f"/admin/uploads/{left.upload_id}")
    begun = [http.post("/admin/uploads", json=begin).json() for _ in range(limits.UPLOADS)]
    assert [each.upload_id for each in each_client.uploads()] == [
        each["upload_id"] for each in begun
    ]
    assert each_client.push(name, with_adapter(base, seed=1)) == 1
    assert each_client.rollback(name, 1) == 2
    for each in begun:
        http.delete(f"/admin/uploads/{each['upload_id']}")


def test_a_full_queue_that_moves_is_waited_out(service, pool):
    with service.client() as filler:
        full = pool.submit(filler.rollout, [[5]] * 256, n=16, request_id="full", **ENDLESS)
        before = service.generated()
        wait_for(lambda: service.generated() > before)
        for protocol in ("rest", "grpc"):
            with service.client(protocol, retry_seconds=1e-9) as patient:
                (late,) = patient.rollout([[5]], timeout_seconds=1)
                assert late.samples[0].stop_reason == "deadline"
            with service.client(protocol) as hasty, pytest.raises(rollserve.OverloadedError):
                hasty.rollout([[5]])
        assert filler.abort("full")
        full.result()


@pytest.mark.usefixtures("slowed")
def test_groups_move_to_the_replica_that_has_finished(service, client, http, base, pool, name):
    def moves():
        return re.search(r'continuations_total.*"balanced".*', http.get("/metrics").text)[0]

    # Equal groups go to the replicas in turn, and those of one end at their first token.
    short, long = {"stop_token_ids": [9], "allowed_token_ids": [9]}, {"ignore_eos": True}
    prompts = [{"token_ids": [20 + at], "sampling": (short, long)[at % 2]} for at in range(8)]
    before = service.wait_until_idle() and moves()
    running = pool.submit(client.rollout, prompts, n=16, max_tokens=1000, request_id=name)
    wait_for(lambda: moves() != before)
    moved = [each.generated_tokens for each in service.status().replicas]
    wait_for(
        lambda: all(
            now.generated_tokens > then + 500
            for now, then in zip(service.status().replicas, moved, strict=True)
        )
    )
    client.abort(name)
    assert_exact(base, running.result()[1::2], 0)
