import asyncio
import random

import pytest

from tests.support.in_process import cluster, request, samples, start, until
from tests.support.scripted import assert_scripted


@pytest.mark.parametrize("mode", ["wait", "keep", "abort"])
async def test_a_pause_rests_the_fleet_and_held_rollouts_get_the_push_made_meanwhile(
    tmp_path, mode
):
    async with cluster(tmp_path, replicas=2) as (fleet, ingress):
        await fleet.publish(5)
        running = await start(fleet, ingress, [[1], [2]], policy="p", n=2, max_tokens=300)
        assert (await fleet.call("PauseFleet", mode=mode)).settled
        drawn = fleet.drawn()
        held = asyncio.create_task(fleet.add_ingress().run(request(policy="p")))
        await asyncio.sleep(0.1)
        await fleet.publish(6)
        fleet.restart_registry()
        await asyncio.sleep(0.2)
        assert (fleet.drawn(), held.done(), running.done()) == (drawn, False, mode != "keep")
        assert (await fleet.call("ResumeFleet")).mode is None
        early, late = await running, await held

    assert_scripted(late.groups[0], {2: 6})
    assert list(late.metadata) == ["2"]
    for group in early.groups:
        assert_scripted(group, {1: 5})
    reasons = {sample.stop_reason for sample in samples(early)}
    assert reasons == {"paused" if mode == "abort" else None}
    assert sum(len(sample.token_ids) for sample in samples(early)) == fleet.drawn() - 10


async def test_after_keep_a_switching_rollout_draws_only_on_the_new_version(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        await fleet.publish(5)
        running = await start(fleet, ingress, policy="p", on_update="switch", max_tokens=300)
        await fleet.call("PauseFleet", mode="keep")
        drawn = fleet.drawn()
        await fleet.publish(6)
        await fleet.call("ResumeFleet")
        result = await running
    assert_scripted(result.groups[0], fleet.marks)
    spans = [(span.version, span.end) for span in samples(result)[0].versions]
    assert spans == [(1, drawn), (2, 300)]


async def test_keep_lets_a_sample_that_cannot_continue_finish(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        running = await start(fleet, ingress, max_tokens=150, presence_penalty=1)
        await fleet.call("PauseFleet", mode="keep")
        assert len(samples(await running)[0].token_ids) == fleet.drawn() == 150


async def test_a_pause_ends_by_itself_and_reaches_another_cluster(tmp_path):
    async with cluster(tmp_path) as (one, _), cluster(tmp_path) as (_, ingress):
        await one.call(
            "PauseFleet",
        )
        await until(lambda: ingress.service.ingress.registry.state.pause.mode)
        held = asyncio.create_task(ingress.run(request()))
        await until(lambda: any(each.lease.held for each in ingress.service.ingress._rollouts()))
        await one.call("PauseFleet", seconds=0.05)
        assert len(samples(await held)[0].token_ids) == 10


@pytest.mark.parametrize("seed", range(5))
async def test_every_caller_racing_pauses_gets_an_exact_answer(tmp_path, seed):
    chance = random.Random(seed)

    async def call(index):
        await asyncio.sleep(chance.random() / 2)
        on_update = chance.choice(["finish", "switch", "abort"])
        asked = request([[index % 90]], policy="p", n=2, on_update=on_update, max_tokens=30)
        return await chance.choice(ingresses).run(asked)

    async with cluster(tmp_path, replicas=2) as (fleet, first):
        ingresses = [first, fleet.add_ingress()]
        await fleet.publish(1)
        calls = asyncio.gather(*map(call, range(100)))
        for mark in range(2, 10):
            await asyncio.sleep(chance.random() / 15)
            await fleet.call("PauseFleet", mode=chance.choice(["wait", "keep", "abort"]))
            await fleet.publish(mark)
            if chance.random() < 0.7:
                await fleet.call("ResumeFleet")
        await fleet.call("ResumeFleet")
        for result in await calls:
            assert_scripted(result.groups[0], fleet.marks)
            for sample in samples(result):
                assert len(sample.token_ids) == 30 or sample.stop_reason in ("paused", "update")
        await until(lambda: not fleet.registry._leases.samples)
