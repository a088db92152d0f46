"""Callers that compete, through the ingress and the replica, on engines with few seats."""

import asyncio
from collections import Counter

import pytest

from rollserve.core.policies import VersionId
from tests.support.in_process import cluster, request, samples, start, until
from tests.support.scripted import assert_scripted

ENDLESS = 90_000
FEW_SEATS = {"card": {"max_sequences": 8}}


def on_replicas(fleet):
    return sum(runner.running_samples for runner in fleet.groups.values())


@pytest.mark.parametrize(
    ("caller", "options"),
    [("other", {}), ("api", {"policy": "p"}), ("api", {}), ("api", {"priority": -1})],
)
async def test_a_small_request_gets_the_next_free_seat(tmp_path, caller, options):
    async with cluster(tmp_path, **FEW_SEATS) as (fleet, ingress):
        await fleet.publish(1)
        seated = await start(fleet, ingress, n=8, max_tokens=ENDLESS, request_id="seated")
        batch = request([[1]] * 100, n=4, max_tokens=ENDLESS, request_id="batch")
        queued = asyncio.create_task(ingress.run(batch))
        await until(lambda: on_replicas(fleet) >= 16)
        small = asyncio.create_task(ingress.run(request(**options), caller))
        await until(lambda: on_replicas(fleet) % 4)
        await ingress.abort("seated")
        assert_scripted((await small).groups[0], fleet.marks)
        await ingress.abort("batch")
        assert {each.stop_reason for each in samples(await queued) + samples(await seated)} == {
            "aborted"
        }


async def test_two_batches_get_equal_shares_and_a_higher_priority_waits(tmp_path):
    async with cluster(tmp_path, **FEW_SEATS) as (fleet, ingress):
        await fleet.publish(1)
        batches = [{}, {"policy": "p"}, {"priority": 1}]
        await asyncio.gather(
            *(
                ingress.run(request([[index]] * 100, n=2, max_tokens=4, **options))
                for index, options in enumerate(batches)
            )
        )
    sent = [job.prompt.token_ids[0] for job in fleet.jobs]
    shares = Counter(sent[sent.index(1) :][:120])
    assert shares[0] == pytest.approx(shares[1], abs=12)
    assert shares[2] <= 8


async def test_a_version_without_a_slot_holds_up_nobody_and_gets_its_turn(tmp_path):
    async with cluster(tmp_path, **FEW_SEATS) as (fleet, ingress):
        holders = []
        for name in ("a", "b"):
            await fleet.publish(1, name)
            options = {"policy": name, "request_id": name, "max_tokens": ENDLESS}
            holders.append(await start(fleet, ingress, **options))
        await fleet.publish(1, "c")
        slotless = asyncio.create_task(ingress.run(request([[1]] * 200, policy="c")))
        await until(lambda: on_replicas(fleet) > 2)
        for policy in ("a", "b", None):
            await ingress.run(request([[2]] * 20, policy=policy))
        assert VersionId("c", 1) not in fleet.groups["replica-0"].slots.loaded()
        await ingress.abort("a")
        assert len(samples(await slotless)) == 200
        await ingress.abort("b")
        await asyncio.gather(*holders)


async def test_a_group_that_reaches_another_replica_counts_against_that_one(tmp_path):
    async with cluster(tmp_path, replicas=2) as (fleet, ingress):
        fleet.misroute = {"replica-0": "replica-1"}
        running = await start(fleet, ingress, max_tokens=ENDLESS, request_id="strayed")
        router = ingress.service.ingress.scheduler.router
        assert {name: load.samples for name, load in router.loads().items()} == {
            "replica-0": 0,
            "replica-1": 1,
        }
        fleet.misroute = {}
        fleet.groups["replica-1"].leave()
        await until(lambda: fleet.groups["replica-0"].generated_tokens)
        assert list(router.loads()) == ["replica-0"]
        await ingress.abort("strayed")
        assert_scripted((await running).groups[0], fleet.marks)


async def test_a_large_batch_costs_few_tasks_and_its_abort_answers_every_prompt(tmp_path):
    async with cluster(tmp_path, **FEW_SEATS) as (fleet, ingress):
        options = {"n": 2, "max_tokens": ENDLESS, "request_id": "large"}
        running = await start(fleet, ingress, [[index % 90] for index in range(3000)], **options)
        assert len(asyncio.all_tasks()) < 200
        (listed,) = (await fleet.call("ListRollouts")).rollouts
        assert (listed.request_id, listed.caller, listed.open_samples) == ("large", "api", 6000)
        await ingress.abort("large")
        result = await running
        await until(lambda: not on_replicas(fleet))
    assert [group.prompt_token_ids for group in result.groups] == [[i % 90] for i in range(3000)]
    assert [each.stop_reason for each in samples(result)] == ["aborted"] * 6000


async def test_a_reader_that_stops_stops_its_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("rollserve.ingress.dispatcher._UNREAD_GROUPS", 10)
    async with cluster(tmp_path, **FEW_SEATS) as (fleet, ingress):
        events = ingress.stream(request([[1]] * 400, max_tokens=1))
        await anext(events)
        await ingress.run(request([[2]] * 400, max_tokens=1))
        assert sum(job.prompt.token_ids[0] == 1 for job in fleet.jobs) < 200
        assert sum([event.group is not None async for event in events]) == 400
