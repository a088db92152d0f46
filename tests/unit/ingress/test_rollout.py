"""The rollout function through faults, updates and overload, with scripted engines."""

import asyncio
import itertools
from contextlib import aclosing

import pytest

from rollserve.errors import (
    BadRequestError,
    ConflictError,
    OverloadedError,
    RollserveError,
    TooLargeError,
    UnavailableError,
)
from rollserve.ingress.rollout import Delta
from tests.support.in_process import cluster, request, samples, start, until
from tests.support.scripted import POISON, SCRIPTED, assert_scripted

ENDLESS = 10_000


async def test_a_lost_replica_repeats_and_loses_no_token(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        await fleet.publish(5)
        running = await start(fleet, ingress, policy="p", n=2, seed=1, max_tokens=300)
        await fleet.publish(6)
        fleet.replace_replica("replica-0")
        result = await running
    assert_scripted(result.groups[0], {1: 5})
    assert [len(sample.token_ids) for sample in samples(result)] == [300, 300]
    assert all(sample.generated for sample in fleet.jobs[1].samples)
    before, after = ([sample.seed for sample in job.samples] for job in fleet.jobs)
    assert before[0] == after[0] != before[1] == after[1]


@pytest.mark.parametrize(
    "options",
    [{"presence_penalty": 1}, {"frequency_penalty": 1}, {"structured_outputs": {"regex": "a"}}],
)
async def test_a_sample_whose_state_cannot_be_rebuilt_starts_again(tmp_path, options):
    async with cluster(tmp_path) as (fleet, ingress):
        running = await start(fleet, ingress, max_tokens=150, **options)
        fleet.replace_replica("replica-0")
        assert_scripted((await running).groups[0], fleet.marks)
    assert [list(job.samples[0].generated) for job in fleet.jobs] == [[], []]
    with pytest.raises(BadRequestError, match="switch cannot be exact"):
        request(policy="p", on_update="switch", **options)


async def test_such_a_sample_fails_if_its_caller_has_seen_tokens(tmp_path):
    async def read_and_kill():
        asked = request(max_tokens=ENDLESS, presence_penalty=1)
        async for event in ingress.open(asked, live=True).events():
            if isinstance(event, Delta):
                fleet.replace_replica("replica-0")

    async with cluster(tmp_path) as (fleet, ingress):
        with pytest.raises(UnavailableError, match="cannot go on exactly"):
            await read_and_kill()


async def test_a_prompt_that_kills_engines_gets_three_tries_and_sinks_no_other(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        result = await ingress.run(request([[1], [2], [POISON], [3], [4]], max_tokens=40))
    assert "3 engines in a row died" in result.groups.pop(2).error.message
    assert sum(job.prompt.token_ids[0] == POISON for job in fleet.jobs) == 3
    for group in result.groups:
        assert_scripted(group, fleet.marks)


async def test_a_group_cannot_lose_replicas_for_good(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        running = asyncio.create_task(ingress.run(request(max_tokens=ENDLESS)))
        while not running.done():
            before = fleet.delivered
            await until(lambda before=before: fleet.delivered > before or running.done())
            fleet.replace_replica(fleet.replicas()[0])
        with pytest.raises(RollserveError, match="8 replicas were lost"):
            await running


async def test_switch_gives_true_spans_and_each_versions_metadata(tmp_path):
    async with cluster(tmp_path, replicas=2) as (fleet, ingress):
        await fleet.publish(5)
        options = {
            "policy": "p",
            "n": 2,
            "on_update": "switch",
            "max_tokens": ENDLESS,
            "request_id": "long",
        }
        running = await start(fleet, ingress, [[1], [2], [3]], **options)
        await until(lambda: len(fleet.served[1]) == 6)
        for mark in (6, 7):
            version = await fleet.publish(mark)
            await until(lambda version=version: len(fleet.served[version]) == 6)
        await ingress.abort("long")
        result = await running
    assert list(result.metadata) == ["1", "2", "3"]
    for group in result.groups:
        assert_scripted(group, fleet.marks)
    for sample in samples(result):
        assert [span.version for span in sample.versions] == [1, 2, 3]


async def test_switch_goes_on_when_pushes_outrun_the_first_token(tmp_path):
    async with cluster(tmp_path, replicas=0) as (fleet, ingress):
        fleet.add_replica(step_seconds=0.1)
        await fleet.publish(1)
        running = asyncio.create_task(ingress.run(request(policy="p", on_update="switch")))
        while not running.done():
            await fleet.publish(len(fleet.marks))
        assert_scripted(running.result().groups[0], fleet.marks)


async def test_on_update_abort_returns_every_token_that_was_drawn(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        await fleet.publish(5)
        running = await start(
            fleet, ingress, policy="p", n=3, on_update="abort", max_tokens=ENDLESS
        )
        await fleet.publish(9, "other")
        await ingress.run(request(policy="other", max_tokens=1))
        assert not running.done()
        await fleet.publish(6)
        result = await running
    assert_scripted(result.groups[0], {1: 5})
    assert {(each.finish_reason, each.stop_reason) for each in samples(result)} == {
        ("abort", "update")
    }
    assert sum(len(sample.token_ids) for sample in samples(result)) == fleet.drawn() - 1


async def test_any_ingress_aborts_also_after_the_registry_restarts(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        other = fleet.add_ingress()
        running = await start(fleet, ingress, request_id="mine", max_tokens=ENDLESS)
        with pytest.raises(ConflictError):
            await other.run(request(request_id="mine"))
        fleet.restart_registry()
        await other.abort("mine")
        assert samples(await running)[0].stop_reason == "aborted"


async def test_a_deadline_returns_what_there_is(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        for doublings in itertools.count():
            asked = request(max_tokens=90_000, timeout_seconds=0.01 * 2**doublings)
            result = await ingress.run(asked)
            assert_scripted(result.groups[0], fleet.marks)
            assert samples(result)[0].stop_reason == "deadline"
            if samples(result)[0].token_ids:
                break


async def test_a_full_queue_refuses_before_any_work_and_frees_as_samples_end(tmp_path):
    async with cluster(tmp_path, max_queued_samples=10) as (fleet, ingress):
        other = fleet.add_ingress()
        running = await start(fleet, ingress, n=8, request_id="big", max_tokens=ENDLESS)
        with pytest.raises(OverloadedError, match="max_queued_samples is 10"):
            await other.run(request(n=3))
        with pytest.raises(TooLargeError):
            await other.run(request(n=11))
        assert len(fleet.jobs) == 1
        await other.run(request(n=2))
        await ingress.abort("big")
        await running
        await until(lambda: not fleet.registry._leases.samples)
        await other.run(request(n=10))


@pytest.mark.parametrize("recorded", [True, False])
async def test_a_rollout_waits_for_a_cold_start_but_not_for_good(tmp_path, recorded):
    options = {"replicas": 0, "recorded": recorded, "capacity_timeout_seconds": 0.5}
    async with cluster(tmp_path, **options) as (fleet, ingress):
        with pytest.raises(UnavailableError, match=r"no replica was ready within 0\.5 s"):
            await ingress.run(request())
        fleet.settings.capacity_timeout_seconds = 3600
        assert (
            samples(await ingress.run(request(timeout_seconds=0.05)))[0].stop_reason == "deadline"
        )
        running = asyncio.create_task(ingress.run(request()))
        await until(lambda: ingress.service.ingress.busy)
        await fleet.record_model(SCRIPTED)
        fleet.add_replica()
        assert_scripted((await running).groups[0], fleet.marks)


async def test_a_newcomer_gets_groups_that_were_waiting(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        asked = request([[1]] * 4, n=2 * SCRIPTED.card.max_sequences, max_tokens=ENDLESS)
        async with aclosing(ingress.stream(asked)) as events:
            await anext(events)
            await until(lambda: fleet.jobs)
            newcomer = fleet.groups[fleet.add_replica()]
            await until(lambda: newcomer.running_samples)
            assert len(fleet.jobs) == 2


async def test_a_sample_that_switches_leaves_its_replica_during_an_outage_of_the_store(tmp_path):
    async def look_up(_):
        raise UnavailableError("the store is down")

    async with cluster(tmp_path) as (fleet, ingress):
        await fleet.publish(1)
        running = await start(fleet, ingress, policy="p", on_update="switch", max_tokens=300)
        fleet.registry.look_up = look_up
        fleet.groups["replica-0"].leave()
        fleet.add_replica()
        assert_scripted((await running).groups[0], fleet.marks)
    assert fleet.groups["replica-1"].generated_tokens


async def test_a_leaving_replica_wastes_no_token_and_gets_no_more_work(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        prompts = [[1], {"token_ids": [2], "sampling": {"presence_penalty": 1}}]
        running = await start(fleet, ingress, prompts, max_tokens=200)
        fleet.groups["replica-0"].leave()
        fleet.add_replica()
        await ingress.run(request([[3]] * 4))
        for group in (await running).groups:
            assert_scripted(group, fleet.marks)
    assert fleet.drawn() == 440
    assert 200 < fleet.groups["replica-0"].generated_tokens < 400
