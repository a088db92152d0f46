"""Heartbeats, deadlines and leases hold whatever is slow, and a reply has a limit."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from rollserve.core import limits
from rollserve.errors import TooLargeError
from rollserve.ingress import rollout
from rollserve.registry import registry
from rollserve.store.layout import Store
from tests.support.in_process import cluster, request, samples, start, until

ENDLESS = 90_000


@contextmanager
def hanging(monkeypatch, owner, name, when=lambda *_: True):
    """Gives an event that is set once a call hangs."""
    original, entered, released = getattr(owner, name), threading.Event(), threading.Event()

    def hang(*arguments, **options):
        if when(*arguments):
            entered.set()
            released.wait()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, hang)
    try:
        yield entered
    finally:
        released.set()


async def test_a_look_up_that_hangs_holds_up_only_its_own_policy(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(registry, "_SETTLE_SECONDS", 0.05)
    async with cluster(tmp_path) as (fleet, ingress):
        for name in ("slow", "quick"):
            await fleet.publish(1, name)
        running = await start(fleet, ingress, max_tokens=ENDLESS, request_id="long")
        with hanging(monkeypatch, Store, "manifests_after", lambda _, name, __: name == "slow"):
            waiting = ingress.stream(request(policy="slow"))
            assert not any(dict(await anext(waiting)).values())
            late = await ingress.run(request(policy="slow", timeout_seconds=0.01))
            assert samples(late)[0].stop_reason == "deadline"
            assert len(samples(await ingress.run(request(policy="quick")))[0].token_ids) == 10
            (holder,) = fleet.registry._leases._holders.values()
            before = holder.heard_at
            await until(lambda: holder.heard_at > before)
            assert not (
                await fleet.call(
                    "PauseFleet",
                )
            ).settled
            await ingress.abort("long")
            await running
            await fleet.call("ResumeFleet")
        assert sum([event.group is not None async for event in waiting]) == 1


async def test_a_deadline_does_not_wait_for_the_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout, "_TOKENIZING_GRACE_SECONDS", 0.01)
    async with cluster(tmp_path) as (_, ingress):
        tokenizer = SimpleNamespace(encode=lambda *_, **__: [1], decode=lambda *_, **__: "")
        ingress.service.ingress.tokenizer._tokenizer = tokenizer
        with hanging(monkeypatch, tokenizer, "encode", lambda text: len(text) > 70_000):
            prompts = ["a" * 70_001] * 50
            late = await ingress.run(request(prompts, timeout_seconds=0.05))
            assert [each.stop_reason for each in samples(late)] == ["deadline"] * 50
            assert len(samples(await ingress.run(request(["a" * 5000])))[0].token_ids) == 10


async def test_upkeep_goes_on_after_an_error_of_any_kind(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        other, failures = fleet.add_ingress(), []

        async def broken(*_):
            failures.append(None)
            raise KeyError

        running = await start(fleet, ingress, max_tokens=ENDLESS, request_id="long")
        fleet.poll_fleet_state = fleet.exchange = broken
        await until(lambda: len(failures) > 10)
        del fleet.poll_fleet_state, fleet.exchange
        await other.abort("long")
        assert samples(await running)[0].stop_reason == "aborted"


async def test_only_leases_that_change_are_reported(tmp_path):
    async with cluster(tmp_path) as (fleet, ingress):
        reports, exchange = [], fleet.registry.exchange

        async def recording(name, report, calls):
            reports.extend([len(report.claims)] if report else [])
            return await exchange(name, report, calls)

        running = await start(fleet, ingress, max_tokens=ENDLESS, request_id="long")
        fleet.exchange = recording
        await until(lambda: reports[-3:] == [0, 0, 0])
        assert (await fleet.status()).running_rollouts == 1
        await ingress.abort("long")
        await running


@pytest.mark.parametrize(
    "options", [{"logprobs": 20, "max_tokens": 50}, {"ignore_eos": True, "max_tokens": 1000}]
)
async def test_a_reply_past_the_limit_is_refused_before_any_work(tmp_path, monkeypatch, options):
    monkeypatch.setattr(limits, "REPLY_BYTES", 10_000)
    async with cluster(tmp_path) as (fleet, ingress):
        await ingress.service.ingress.card()
        with pytest.raises(TooLargeError, match=r"the reply would take .* stream it"):
            await ingress.run(request([[1], [2]], **options))
        with pytest.raises(TooLargeError, match="the group would take"):
            await anext(ingress.stream(request(n=2, **options)))
        assert fleet.jobs == []


async def test_a_reply_that_grows_past_the_limit_ends_there(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_BYTES", 800)
    async with cluster(tmp_path) as (_, ingress):
        with pytest.raises(TooLargeError, match="the reply"):
            await ingress.run(request([[1]] * 11))
        prompts = [[1], {"token_ids": [2], "sampling": {"max_tokens": ENDLESS}}]
        groups = [event.group async for event in ingress.stream(request(prompts)) if event.group]
        assert {group.index: group.error and group.error.code for group in groups} == {
            0: None,
            1: "too_large",
        }
