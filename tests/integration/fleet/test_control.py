"""New versions in mid-rollout, pauses, holds and overload, on real engines."""

import asyncio
import time

import pytest

import rollserve
from tests.support.models import assert_exact, assert_exact_by_span, with_adapter
from tests.support.service import wait_for

ENDLESS = {"max_tokens": 1000, "ignore_eos": True}


def wait_for_tokens(service, running, samples):
    """Until all its samples run, and each of their replicas has drawn since."""

    def all_running():
        replicas = service.status().replicas
        return running.done() or (
            sum(each.running_samples for each in replicas) >= samples
            and {each.id: each.generated_tokens + 8 * each.running_samples for each in replicas}
        )

    def drawn():
        busy = [each for each in service.status().replicas if each.running_samples]
        return all(each.generated_tokens >= wanted[each.id] for each in busy)

    wanted = wait_for(all_running)
    wait_for(lambda: running.done() or drawn())


def begin(service, pool, client, prompts, **options):
    service.wait_until_idle()
    running = pool.submit(client.rollout, prompts, **options)
    wait_for_tokens(service, running, len(prompts) * options.get("n", 1))
    return running


def test_32_samples_switch_versions_with_true_spans(service, client, base, name, pool):
    models = {1: with_adapter(base, seed=1), 2: with_adapter(base, seed=2)}
    client.push(name, models[1], metadata={"step": 1})
    options = {"policy": name, "n": 8, "on_update": "switch"} | ENDLESS
    with service.slowed():
        running = begin(service, pool, client, [[5 + index] for index in range(4)], **options)
        client.push(name, models[2], metadata={"step": 2})
    groups = running.result()
    assert groups.metadata == {1: {"step": 1}, 2: {"step": 2}}
    for group in groups:
        assert_exact_by_span(models, group)
        for sample in group.samples:
            assert [span.version for span in sample.versions] == [1, 2]
            assert len(sample.token_ids) == ENDLESS["max_tokens"]


@pytest.mark.usefixtures("slowed")
def test_a_new_version_can_abort(service, each_client, base, name, pool):
    each_client.push(name, model := with_adapter(base, seed=1))
    running = begin(service, pool, each_client, [[5]], policy=name, on_update="abort", **ENDLESS)
    assert each_client.rollback(name, 1, expected_version=1) == 2
    groups = running.result()
    assert_exact(model, groups, 1)
    assert (groups[0].samples[0].finish_reason, groups[0].samples[0].stop_reason) == (
        "abort",
        "update",
    )
    assert_exact(model, each_client.rollout([[5]], policy=name, max_tokens=3), 2)


@pytest.mark.usefixtures("slowed")
def test_a_pause_keeps_samples_and_takes_pushes(service, each_client, base, name, pool):
    models = {1: with_adapter(base, seed=1), 2: with_adapter(base, seed=2)}
    each_client.push(name, models[1])
    options = {"policy": name, "on_update": "switch", "request_id": name} | ENDLESS
    running = begin(service, pool, each_client, [[5], [6]], **options)
    each_client.pause("keep")
    held = pool.submit(each_client.rollout, [[7]], policy=name, max_tokens=3)
    each_client.push(name, models[2])
    wait_for(lambda: not any(each.running_samples for each in service.status().replicas))
    assert (each_client.status().pause.mode, running.done(), held.done()) == ("keep", False, False)
    each_client.resume()
    assert_exact(models[2], held.result(), 2)
    wait_for_tokens(service, running, 2)
    each_client.abort(name)
    for group in running.result():
        assert_exact_by_span(models, group)
        assert [span.version for span in group.samples[0].versions] == [1, 2]


@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
def test_100_requests_racing_a_pause_all_get_an_answer(service, base, mode):
    async def race():
        async def call(index):
            await asyncio.sleep(index / 100)
            return await client.rollout([[5 + index]], max_tokens=3, ignore_eos=True)

        async with rollserve.AsyncClient(
            f"grpc://{service.grpc_address}", retry_seconds=0
        ) as client:
            calls = asyncio.gather(*map(call, range(100)))
            await asyncio.sleep(0.5)
            await client.pause(mode)
            await client.resume()
            return await calls

    for groups in asyncio.run(race()):
        (sample,) = groups[0].samples
        assert len(sample.token_ids) == 3 or (mode, sample.stop_reason) == ("abort", "paused")
        if sample.token_ids:
            assert_exact(base, groups, 0)


def test_a_pin_keeps_a_version_past_retention(each_client, base, name):
    def kept():
        return [info.version for info in each_client.policy(name).versions]

    each_client.push(name, model := with_adapter(base, seed=1))
    pin = each_client.pin(name)
    assert pin in each_client.pins()
    for _ in range(4):
        each_client.push(name, model)
    wait_for(lambda: kept() == [1, 3, 4, 5])
    assert (each_client.unpin(pin.pin_id), each_client.unpin(pin.pin_id)) == (True, False)
    wait_for(lambda: kept() == [3, 4, 5])
    made = each_client.reserve(1)
    assert each_client.reservations() == [made]
    assert each_client.unreserve(made.reservation_id)


def test_overload_is_a_429_and_a_deadline_ends_the_wait(service, client, pool):
    client.pause()
    held = pool.submit(client.rollout, [[5]] * 4, n=1024, request_id="held")
    wait_for(lambda: service.status().open_samples == 4096)
    with service.http("api_key") as http:  # Another key would still have room.
        refused = http.post("/v1/rollouts", json={"prompts": [{"token_ids": [5]}]})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert client.abort("held")
    held.result()
    wait_for(lambda: not service.status().open_samples)
    began = time.monotonic()
    assert client.rollout([[5]], timeout_seconds=1)[0].samples[0].stop_reason == "deadline"
    assert time.monotonic() - began > 1
    client.resume()


@pytest.mark.usefixtures("slowed")
def test_any_ingress_aborts(service, client, pool):
    """Each call goes to one of the two at random, so some of these cross over."""
    names = [f"cross-{index}" for index in range(8)]
    running = [pool.submit(client.rollout, [[5]], request_id=name, **ENDLESS) for name in names]
    wait_for(lambda: service.status().running_rollouts == len(names))
    assert service.status().ingresses == 2
    assert all(map(client.abort, names))
    assert {each.result()[0].samples[0].stop_reason for each in running} == {"aborted"}
