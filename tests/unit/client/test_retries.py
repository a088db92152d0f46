"""The SDK's retries, over a connection that is lost at random."""

import random
from contextlib import aclosing

import pytest

from rollserve.client.batch import BatchRun
from rollserve.client.push import Pusher
from rollserve.client.retry import RetryBudget
from rollserve.client.rollout import build_batch
from rollserve.core.caller import ADMIN
from rollserve.core.calls import CommitUpload
from rollserve.core.requests import RolloutRequest
from rollserve.core.schema import parse
from rollserve.core.seeds import derive_seed
from rollserve.errors import UnavailableError
from tests.support.adapters import CONFIG, tensors
from tests.support.in_process import cluster
from tests.support.scripted import assert_scripted


class FlakyTransport:
    def __init__(self, fleet, ingress, seed):
        self.fleet, self.ingress, self.random = fleet, ingress, random.Random(seed)
        self.faults = 0

    def maybe_fail(self, chance):
        if self.random.random() < chance:
            self.faults += 1
            raise UnavailableError

    async def stream(self, body):
        async with aclosing(self.ingress.stream(parse(RolloutRequest, body))) as events:
            async for event in events:
                yield event
                if event.group or event.start:
                    await self.fleet.publish(len(self.fleet.marks))
                    self.maybe_fail(0.4)

    async def call(self, call):
        reply = await self.ingress.service.answer(call, ADMIN)
        self.maybe_fail(0.8 * isinstance(call, CommitUpload))
        return reply


async def test_with_full_weights_a_retry_goes_on_under_the_newest_version(tmp_path):
    asked = build_batch([[index] for index in range(8)], {"policy": "p", "max_tokens": 10})
    async with cluster(tmp_path, full_weights=True) as (fleet, ingress):
        transport, began_on = FlakyTransport(fleet, ingress, 1), {}
        await fleet.publish(1)
        run = BatchRun(transport, asked, RetryBudget(60), began_on)
        groups = [event.group async for event in run.events() if event.group]
    assert len(groups) == 8
    assert max(began_on.values()) > 1
    for group in groups:
        assert_scripted(group, {began_on[group.index]: fleet.marks[began_on[group.index]]})


@pytest.mark.parametrize("on_update", ["finish", "switch"])
@pytest.mark.parametrize("seed", range(4))
async def test_the_sdk_asks_again_for_what_it_lacks(tmp_path, seed, on_update):
    prompts = [[index] for index in range(8)] + [[-1]]
    options = {"policy": "p", "seed": 1, "request_id": "mine", "on_update": on_update}
    asked = build_batch(prompts, options | {"max_tokens": 10})
    async with cluster(tmp_path) as (fleet, ingress):
        transport = FlakyTransport(fleet, ingress, seed)
        await fleet.publish(1)
        events = [event async for event in BatchRun(transport, asked, RetryBudget(60)).events()]
    *groups, failed = sorted((each.group for each in events if each.group), key=lambda g: g.index)
    assert transport.faults > 0
    assert [group.prompt_token_ids for group in groups] == prompts[:8]
    told = {int(version) for event in events for version in event.metadata or [1]}
    assert (told == {1}) == (on_update == "finish")
    for group in groups:
        assert_scripted(group, {version: fleet.marks[version] for version in told})
    assert (failed.index, failed.error.code) == (8, "bad_request")
    streams = {
        (job.samples[0].seed, job.prompt.token_ids[0])
        for job in fleet.jobs
        if not job.samples[0].generated
    }
    assert streams == {(derive_seed(1, place, 0), place) for place in range(8)}


async def test_a_push_whose_reply_is_lost_publishes_once(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        transport = FlakyTransport(fleet, ingress, seed=1)
        pusher = Pusher(transport, None, 60, True)
        version = await pusher.push("p", tensors(), CONFIG, {"expected_version": 0})
        assert transport.faults > 0
        assert version == (await fleet.call("GetPolicy", name="p")).version == 1
