"""A fleet with full weights, around scripted engines that draw on whatever they hold just then."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.jobs import PauseNotice
from rollserve.core.policies import BASE, VersionId
from rollserve.core.updates import Placements, WeightState
from rollserve.errors import (
    BadRequestError,
    ConflictError,
    ExpiredError,
    RollserveError,
    StartError,
)
from rollserve.registry.rolling_update import next_moves
from tests.support.adapters import CONFIG, weights
from tests.support.in_process import cluster, request, samples, start, until
from tests.support.scripted import POISON, SCRIPTED, assert_scripted, full_file

VERSIONS = [BASE, *(VersionId("p", number) for number in range(1, 5))]


def held(fleet):
    return sorted(groups.weight_state.version.version for groups in fleet.groups.values())


def spans(result):
    return {tuple(span.version for span in sample.versions) for sample in samples(result)}


def check(result, fleet):
    for group in result.groups:
        assert_scripted(group, fleet.marks)
    return spans(result)


@given(
    st.lists(st.sampled_from(VERSIONS), min_size=1, max_size=4), st.sets(st.sampled_from(VERSIONS))
)
def test_moves_end_with_the_oldest_needed_versions_held_and_the_rest_on_the_newest(start, needed):
    holdings = {str(index): WeightState(version) for index, version in enumerate(start)}
    newest, moves, open_samples = VERSIONS[-1], {}, dict.fromkeys(needed, 1)
    for _ in range(len(holdings) * len(VERSIONS)):
        if not (moves := next_moves(moves, holdings, {}, newest, open_samples, 256)):
            break
        assert next_moves(moves, holdings, {}, newest, open_samples, 256) == moves
        assert sum(holdings[key].version in needed for key in moves) <= 1
        holdings |= {key: WeightState(version) for key, version in moves.items()}
    assert not moves
    expected = [*sorted(needed - {newest}), *[newest] * len(start)][: len(start)]
    assert sorted(holding.version for holding in holdings.values()) == expected


@pytest.mark.parametrize(
    ("old", "new", "staying"),
    [(0, 0, 0), (1, 0, 1), (600, 0, 3), (9000, 0, 8), (9000, 1, 7), (9000, 9000, 4)],
)
def test_a_backlog_keeps_the_replicas_that_it_fills_and_idle_ones_move_at_once(old, new, staying):
    first, newest = VERSIONS[1:3]
    holdings, rounds = {str(index): WeightState(first) for index in range(8)}, 0
    needed = {version: count for version, count in ((first, old), (newest, new)) if count}
    while moves := next_moves({}, holdings, {}, newest, needed, 256):
        holdings |= {key: WeightState(version) for key, version in moves.items()}
        rounds += 1
    assert sum(each.version == first for each in holdings.values()) == staying
    assert rounds == (-(-(8 - staying) // 2) if old else 1)


async def test_of_two_first_pushes_one_wins_and_goes_on(tmp_path):
    async with cluster(tmp_path, 0, full_weights=True) as (fleet, _):
        pushes = (fleet.publish(1, policy) for policy in "pq")
        outcomes = await asyncio.gather(*pushes, return_exceptions=True)
        assert {type(each) for each in outcomes} == {int, ConflictError}
        assert await fleet.publish(2, "pq"[outcomes.index(1)]) == 2
        assert len(list((tmp_path / "weights").iterdir())) == 2


@pytest.mark.parametrize("replicas", [1, 3])
async def test_finish_drains_a_replica_and_serves_queued_groups_first(tmp_path, replicas):
    async with cluster(tmp_path, replicas, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        # More than the replicas take at once, so some groups are still at the ingress.
        prompts = [[index] for index in range(5 * replicas)]
        running = await start(fleet, ingress, prompts, policy="p", n=260, max_tokens=20)
        await fleet.publish(2)
        assert check(await ingress.run(request(policy="p")), fleet) == {(2,)}
        assert check(await running, fleet) == {(1,)}
        await until(lambda: held(fleet) == [2] * replicas)


async def test_busy_replicas_update_in_turn_while_the_rest_serve(tmp_path):
    async with cluster(tmp_path, 4, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        await until(lambda: held(fleet) == [1] * 4)
        options = {"policy": "p", "on_update": "switch", "max_tokens": 600}
        running = await start(fleet, ingress, [[index] for index in range(8)], **options)
        await fleet.publish(2)
        seen = set()
        while held(fleet) != [2] * 4:
            seen.add(sum(groups.weight_state.closed for groups in fleet.groups.values()))
            await asyncio.sleep(0.002)
        assert 0 < max(seen) < 4
        assert check(await running, fleet) == {(1, 2)}


@pytest.mark.parametrize("replicas", [1, 2])
async def test_abort_also_ends_the_groups_that_wait(tmp_path, replicas):
    async with cluster(tmp_path, replicas, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        options = {"policy": "p", "on_update": "abort", "max_tokens": 10_000, "n": 260}
        running = await start(fleet, ingress, [[1]] * 6, **options)
        await fleet.publish(2)
        result = await running
        assert check(result, fleet) == {(1,), ()}
        assert {sample.stop_reason for sample in samples(result)} == {"update"}


async def test_a_replica_goes_back_for_samples_whose_own_was_lost(tmp_path):
    async with cluster(tmp_path, 1, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        running = await start(fleet, ingress, policy="p", max_tokens=700)
        (victim,) = fleet.groups
        await fleet.publish(2)
        fleet.add_replica()
        await until(lambda: held(fleet) == [1, 2])
        del fleet.groups[victim]
        assert check(await running, fleet) == {(1,)}
        await until(lambda: held(fleet) == [2])


async def test_a_replica_that_fails_half_way_draws_nothing_more(tmp_path):
    async with cluster(tmp_path, 1, full_weights=True) as (fleet, ingress):
        (victim,) = fleet.groups.values()
        victim.backend.mortal = True
        await fleet.publish(POISON)
        assert check(await ingress.run(request(policy="p")), fleet) == {(1,)}
        assert (victim.backend.dead, victim.generated_tokens) == (True, 0)


async def test_older_versions_expire_but_can_be_rolled_back_to(tmp_path):
    async with cluster(tmp_path, 2, full_weights=True) as (fleet, ingress):
        assert check(await ingress.run(request()), fleet) == {(0,)}
        for mark in (1, 2):
            await fleet.publish(mark)
        for policy in (None, "p@1"):
            with pytest.raises(ExpiredError, match="only p@2 is served"):
                await ingress.run(request(policy=policy))
        with pytest.raises(ConflictError, match="one policy, and that is 'p'"):
            await fleet.publish(3, "q")
        with pytest.raises(BadRequestError, match="merge the adapter"):
            await fleet.push(weights(), policy="p", config=CONFIG)
        fleet.marks[(await fleet.call("Rollback", name="p", version=1)).version] = 1
        assert check(await ingress.run(request(policy="p")), fleet) == {(3,)}
        fleet.marks[(await fleet.call("Rollback", name="p", version=0)).version] = 0
        assert check(await ingress.run(request(policy="p")), fleet) == {(4,)}
        await fleet.call("DeletePolicy", name="p")
        assert check(await ingress.run(request()), fleet) == {(0,)}
        await fleet.publish(7, "q")
        assert check(await ingress.run(request(policy="q")), fleet) == {(1,)}
        with pytest.raises(StartError, match="the store is for full weights"):
            await fleet.record_model(SCRIPTED)


async def test_weights_go_in_during_a_pause(tmp_path):
    async with cluster(tmp_path, 1, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        kept = await start(fleet, ingress, policy="p", on_update="switch", max_tokens=300)
        await fleet.call("PauseFleet", mode="keep")
        waiting = asyncio.create_task(ingress.run(request(policy="p")))
        await asyncio.sleep(0.05)
        await fleet.publish(2)
        await until(lambda: held(fleet) == [2])
        await fleet.call("ResumeFleet")
        assert (check(await kept, fleet), check(await waiting, fleet)) == ({(1, 2)}, {(2,)})


async def test_corrupt_weights_are_named_and_never_loaded(tmp_path):
    async with cluster(tmp_path, 0, full_weights=True) as (fleet, ingress):
        await fleet.publish(1)
        (stored,) = (tmp_path / "weights").iterdir()
        stored.write_bytes(full_file(5))
        for _ in range(2):
            fleet.add_replica()
        with pytest.raises(RollserveError, match=f"{stored.name}, the weights of p@1, is corrupt"):
            await ingress.run(request(policy="p"))
        assert held(fleet) == [0, 0]
        await fleet.publish(2)
        assert check(await ingress.run(request(policy="p")), fleet) == {(2,)}


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_is_lost_wrong_or_stale_among_pushes_and_faults(tmp_path, seed):
    chance = random.Random(seed)
    async with cluster(tmp_path, 1 + seed, full_weights=True) as (fleet, ingress):
        newest, running = await fleet.publish(1), []
        for step in range(60):
            mode = chance.choice(["finish", "switch"])
            asked = request(
                [[step]], policy="p", n=2, max_tokens=chance.randint(5, 80), on_update=mode
            )
            running.append((newest, mode, asyncio.create_task(ingress.run(asked))))
            await asyncio.sleep(0.02)
            if step % 9 == 4:
                newest = await fleet.publish(step)
            elif step % 20 == 10:
                fleet.replace_replica(chance.choice(list(fleet.groups)))
            elif step == 35:
                fleet.restart_registry()
        for floor, mode, task in running:
            for versions in check(result := await task, fleet):
                assert floor <= versions[0]
                assert len(versions) == 1 or mode == "switch"
            assert {sample.finish_reason for sample in samples(result)} == {"length"}


async def test_an_ingress_hears_at_once_of_a_move_between_its_polls(tmp_path):
    async with cluster(tmp_path, 1, full_weights=True) as (fleet, door):
        await door.run(request([[1]]))
        poll = fleet.registry.poll_fleet_state("late", PauseNotice(), Placements())
        with pytest.raises(StopIteration) as ended:  # It never waited.
            poll.send(None)
        assert ended.value.value[0].placements.serving.keys() == {BASE}
