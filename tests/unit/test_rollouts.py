"""The rollout function and the SDK's retries, over a real registry and a scripted engine."""

import asyncio
import random
from contextlib import aclosing

import pytest

from rollserve.api import rollouts
from rollserve.api.rollouts import Rollouts
from rollserve.client import push as sdk_push
from rollserve.client import retry
from rollserve.client import rollout as sdk_rollout
from rollserve.client.adapter import open_adapter
from rollserve.client.retry import Patience
from rollserve.core.continuation import derive_seed
from rollserve.core.jobs import Chunk
from rollserve.core.policies import Push
from rollserve.core.requests import RolloutRequest
from rollserve.core.schema import parse
from rollserve.errors import ReplicaLostError, RollserveError, UnavailableError
from rollserve.settings import Settings
from rollserve.store.registry import Registry
from tests.support.adapters import CONFIG, RECORD, tensors, weights


def next_token(prefix, version):
    return derive_seed(prefix, version) % 100


def expected_tokens(prompt, version, count):
    tokens = []
    for _ in range(count):
        tokens.append(next_token(prompt + tokens, version))
    return tokens


class ScriptedEngine:
    """Its tokens depend on prefix and version. It dies after each of the given numbers of steps."""

    def __init__(self, deaths=(), step_seconds=0):
        self.deaths, self.step_seconds, self.jobs = list(deaths), step_seconds, []

    async def generate(self, job):
        self.jobs.append(job)
        dies_at = self.deaths.pop(0) if self.deaths else None
        drawn = {sample.index: list(sample.drawn) for sample in job.samples}
        for step in range(job.max_tokens):
            await asyncio.sleep(self.step_seconds)
            if step == dies_at:
                raise ReplicaLostError
            chunks = []
            for index, tokens in drawn.items():
                if len(tokens) < job.max_tokens:
                    tokens.append(
                        next_token(job.prompt + tokens, job.version and job.version.version)
                    )
                    finish = "length" if len(tokens) == job.max_tokens else None
                    chunks.append(Chunk(index, tokens[-1:], [-1.0], finish_reason=finish))
            yield chunks


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(rollouts, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(retry, "_FIRST_WAIT_SECONDS", 0)


@pytest.fixture
def settings(tmp_path):
    return Settings(model="tiny", store=str(tmp_path), capacity_timeout_seconds=0)


@pytest.fixture
def registry(settings):
    opened = Registry(settings, list)
    asyncio.run(opened.record_model(RECORD))
    return opened


def request(prompts=([1, 2],), **options):
    return sdk_rollout.build_request(prompts, {"max_tokens": 10} | options)


@pytest.mark.parametrize("deaths", [[0], [4], [3, 5], [9, 0]])
def test_a_lost_replica_repeats_and_loses_no_token(settings, registry, deaths):
    engine = ScriptedEngine(deaths)
    result = asyncio.run(Rollouts(settings, registry, engine.generate).run(request(n=2, seed=1)))
    assert [sample.token_ids for sample in result.groups[0].samples] == [
        expected_tokens([1, 2], None, 10)
    ] * 2
    assert len(engine.jobs[-1].samples[0].drawn) == sum(deaths)
    seeds = {
        (sample.index, len(sample.drawn)): sample.seed
        for job in engine.jobs
        for sample in job.samples
    }
    assert len(set(seeds.values())) == len(seeds)


@pytest.mark.parametrize(
    "options",
    [{"presence_penalty": 1}, {"frequency_penalty": 1}, {"structured_outputs": {"regex": "a"}}],
)
def test_a_sample_whose_state_cannot_be_rebuilt_starts_again(settings, registry, options):
    engine = ScriptedEngine([4])
    result = asyncio.run(Rollouts(settings, registry, engine.generate).run(request(**options)))
    assert [job.samples[0].drawn for job in engine.jobs] == [[], []]
    assert result.groups[0].samples[0].token_ids == expected_tokens([1, 2], None, 10)


def test_a_prompt_that_kills_engines_gets_three_tries(settings, registry):
    engine = ScriptedEngine([1] * 9)
    with pytest.raises(RollserveError, match="3 replicas in a row died"):
        asyncio.run(Rollouts(settings, registry, engine.generate).run(request()))
    assert len(engine.jobs) == 3


def test_a_rollout_without_any_replica_fails_in_time(settings, registry):
    async def run():
        service = Rollouts(settings, registry, ScriptedEngine(step_seconds=60).generate)
        following = asyncio.create_task(service.follow_registry())
        with pytest.raises(UnavailableError, match="no replica was ready"):
            await service.run(request())
        following.cancel()

    asyncio.run(run())


class FlakyTransport:
    """Calls the service directly, and loses the connection at random."""

    def __init__(self, service, registry, seed):
        self.service, self.registry, self.random = service, registry, random.Random(seed)
        self.faults = 0

    def maybe_fail(self, chance):
        if self.random.random() < chance:
            self.faults += 1
            raise UnavailableError

    async def stream(self, body):
        async with aclosing(self.service.stream(parse(RolloutRequest, body))) as events:
            async for event in events:
                yield event
                await self.registry.push(Push(policy="p", config=CONFIG), [weights()])
                self.maybe_fail(0.4)

    async def call(self, name, body):
        data = body.pop("weights")
        published = await self.registry.push(parse(Push, body), [data])
        self.maybe_fail(0.8)
        return published.wire()


@pytest.mark.parametrize("seed", range(4))
def test_the_sdk_asks_again_for_what_it_lacks_on_the_same_version(settings, registry, seed):
    prompts = [[index] for index in range(8)] + [[-1]]
    engine = ScriptedEngine()
    transport = FlakyTransport(Rollouts(settings, registry, engine.generate), registry, seed)

    async def run():
        await registry.push(Push(policy="p", config=CONFIG), [weights()])
        asked = request(prompts, policy="p", seed=1, request_id="mine")
        return [
            event.group
            async for event in sdk_rollout.stream(transport, asked, Patience(9))
            if event.group
        ]

    *groups, failed = sorted(asyncio.run(run()), key=lambda group: group.index)
    assert transport.faults > 0
    assert [group.samples[0].token_ids for group in groups] == [
        expected_tokens(p, 1, 10) for p in prompts[:8]
    ]
    assert (failed.index, failed.error.code) == (8, "bad_request")
    streams = {(job.samples[0].seed, job.prompt[0]) for job in engine.jobs}
    assert len({seed for seed, _ in streams}) == len(streams)


def test_a_push_whose_reply_is_lost_publishes_once(registry):
    transport = FlakyTransport(None, registry, seed=1)
    push, adapter = (
        Push(policy="p", config=CONFIG, expected_version=0),
        open_adapter(tensors(), CONFIG),
    )
    published = asyncio.run(sdk_push.send(transport, push, adapter, lambda *_: None, Patience(9)))
    assert transport.faults > 0
    assert published.version == asyncio.run(registry.policy("p")).version == 1
