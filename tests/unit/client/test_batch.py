"""Batches that one request cannot hold."""

import asyncio
from contextlib import aclosing, nullcontext

import pytest

import rollserve
from rollserve.client.rollout import build_batch
from rollserve.core import limits
from rollserve.core.requests import RolloutRequest
from rollserve.core.schema import parse
from rollserve.core.seeds import derive_seed
from tests.support.in_process import cluster, start, until
from tests.support.scripted import assert_scripted

ENDLESS = 90_000
PROMPTS = [[index] * 20 for index in range(40)]


class Direct:
    """A transport that takes turns among ingresses."""

    def __init__(self, *ingresses):
        self.ingresses, self.requests, self.refusals = ingresses, [], 0

    async def stream(self, body):
        self.requests.append(asked := parse(RolloutRequest, body))
        ingress = self.ingresses[len(self.requests) % len(self.ingresses)]
        try:
            async with aclosing(ingress.stream(asked)) as events:
                async for event in events:
                    yield event
        except rollserve.OverloadedError:
            self.refusals += 1
            raise

    async def call(self, call):
        return await self.ingresses[0].abort(call.request_id)


def connect(*ingresses, retry_seconds=0):
    client = rollserve.AsyncClient(retry_seconds=retry_seconds)
    client._transport = Direct(*ingresses)
    return client, client._transport


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(limits, "SAMPLES", 32)


@pytest.mark.parametrize(
    ("limit", "size"), [("PROMPTS", 12), ("SAMPLES", 32), ("REQUEST_BYTES", 1500), (None, 9)]
)
async def test_parts_give_one_result_on_one_version_with_the_seeds_of_the_whole(
    tmp_path, monkeypatch, limit, size
):
    if limit:
        monkeypatch.setattr(limits, limit, size)
    async with cluster(tmp_path, max_queued_samples=1000 if limit else size) as (fleet, ingress):
        client, transport = connect(ingress, fleet.add_ingress())
        await fleet.publish(1)
        running = asyncio.create_task(
            client.rollout(PROMPTS, policy="p", n=2, max_tokens=9, seed=5)
        )
        await until(lambda: fleet.jobs)
        await fleet.publish(2)
        groups = await running
    assert len(transport.requests) > 4
    assert ([group.prompt_token_ids for group in groups], list(groups.metadata)) == (PROMPTS, [1])
    for group in groups:
        assert_scripted(group, {1: 1})
    assert {job.terms.flow.request_id for job in fleet.jobs} == {groups.request_id}
    seeds = {(job.prompt.token_ids[0], each.seed) for job in fleet.jobs for each in job.samples}
    assert seeds == {(at, derive_seed(5, at, index)) for at in range(40) for index in range(2)}


async def test_what_fits_goes_as_one_request_that_an_older_service_would_take(tmp_path):
    async with cluster(tmp_path) as (_, ingress):
        client, transport = connect(ingress)
        await client.rollout(PROMPTS, max_tokens=1, seed=1)
    (sent,) = transport.requests
    asked = build_batch(PROMPTS, {"max_tokens": 1, "seed": 1})
    assert sent.model_dump(exclude_unset=True) == asked.model_dump(exclude_unset=True)


@pytest.mark.usefixtures("small_requests")
@pytest.mark.parametrize("cause", ["aborted", "update", "paused", "deadline"])
async def test_what_aborts_a_part_aborts_the_batch(tmp_path, cause):
    async with cluster(tmp_path) as (fleet, ingress):
        client, transport = connect(ingress, fleet.add_ingress())
        await fleet.publish(1)
        options = {"policy": "p", "on_update": "abort", "request_id": "all", "max_tokens": ENDLESS}
        options |= {"timeout_seconds": 0.2} if cause == "deadline" else {}
        running = asyncio.create_task(client.rollout(PROMPTS, n=2, **options))
        await until(lambda: len(fleet.jobs) == 16 or running.done())
        if cause == "aborted":
            assert await client.abort("all")
        elif cause == "update":
            await fleet.publish(2)
        elif cause == "paused":
            await fleet.call("PauseFleet", mode="abort")
        groups = await running
    assert len(transport.requests) <= 4
    assert [group.prompt_token_ids for group in groups] == PROMPTS
    assert [each.stop_reason for group in groups for each in group.samples] == [cause] * 80


@pytest.mark.usefixtures("small_requests")
async def test_a_part_that_ends_before_it_has_a_version_is_no_sign_of_a_push(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        client, transport = connect(ingress)
        await fleet.publish(1)
        stream, hurry = transport.stream, {"timeout_seconds": 1e-9}
        transport.stream = lambda body: stream(
            body | hurry if len(transport.requests) == 1 else body
        )
        groups = await client.rollout(PROMPTS, policy="p", n=2, on_update="abort", max_tokens=2)
    causes = {each.stop_reason for group in groups for each in group.samples}
    assert causes - {None} == {"deadline"}


@pytest.mark.usefixtures("small_requests")
async def test_bad_prompts_sink_only_themselves_unless_all_are_bad(tmp_path):
    async with cluster(tmp_path, max_queued_samples=8) as (_, ingress):
        client, _ = connect(ingress)
        prompts = [[-1]] * 20 + [[1]] * 20 + [{"token_ids": [1], "n": 9}, [1]]
        codes = [
            each.error and each.error.code for each in await client.rollout(prompts, max_tokens=1)
        ]
        assert codes == ["bad_request"] * 20 + [None] * 20 + ["too_large", None]
        with pytest.raises(rollserve.BadRequestError, match="token id -1"):
            await client.rollout([[-1]] * 40)
        with pytest.raises(rollserve.TooLargeError, match="max_queued_samples"):
            await client.rollout([[1]] * 40, n=9)


async def test_a_full_queue_is_waited_out_only_while_it_moves(tmp_path):
    async with cluster(tmp_path, max_queued_samples=2) as (fleet, ingress):
        client, transport = connect(ingress, retry_seconds=1e-9)
        running = await start(fleet, ingress, n=2, max_tokens=ENDLESS, request_id="full")
        with pytest.raises(rollserve.OverloadedError):
            await client.rollout([[1]], max_tokens=1)
        fleet.registry._leases._moved_at = float("inf")
        (late,) = await client.rollout([[1]], timeout_seconds=0.01)
        assert late.samples[0].stop_reason == "deadline"
        waiting, before = (
            asyncio.create_task(client.rollout([[1]], max_tokens=1)),
            transport.refusals,
        )
        await until(lambda: transport.refusals > before + 10)
        await ingress.abort("full")
        assert len((await waiting)[0].samples[0].token_ids) == 1
        await running


@pytest.mark.parametrize("refusals", [1, 2])
async def test_a_part_that_has_just_ended_gets_one_wait_to_leave_the_queue(
    tmp_path, monkeypatch, refusals
):
    """The registry hears of its end from its ingress, and the next part may reach another."""
    monkeypatch.setattr(limits, "PROMPTS", 1)
    monkeypatch.setattr("rollserve.client.batch._ROOM_SECONDS", 0.001)
    async with cluster(tmp_path) as (_, ingress):
        client, transport = connect(ingress)
        stream, ended = transport.stream, asyncio.Event()

        async def refusing(body):
            if transport.requests and transport.refusals < refusals:
                await ended.wait()
                transport.refusals += 1
                raise rollserve.OverloadedError("the queue is full")
            async for event in stream(body):
                yield event
            ended.set()

        transport.stream = refusing
        with pytest.raises(rollserve.OverloadedError) if refusals > 1 else nullcontext():
            groups = await client.rollout([[1], [2]], max_tokens=1)
            assert [len(each.samples) for each in groups] == [1, 1]
    assert transport.refusals == refusals


async def test_finished_groups_outlast_a_delete_of_their_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROMPTS", 4)
    async with cluster(tmp_path) as (fleet, ingress):
        await fleet.publish(1)
        running = asyncio.create_task(
            connect(ingress)[0].rollout(PROMPTS, policy="p", max_tokens=200)
        )
        await until(lambda: fleet.jobs)
        await fleet.call("DeletePolicy", name="p")
        groups = await running
    assert {group.error and group.error.code for group in groups} == {None, "not_found"}
    assert_scripted(groups[0], {1: 1})
