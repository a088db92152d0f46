"""A delay shows in its own stage of a group's timing, and in the status while it lasts."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from rollserve.core.status import ReplicaStatus
from rollserve.ingress import dispatcher
from rollserve.replica.activity import Activity
from tests.support.in_process import cluster, request, start, until
from tests.support.scripted import ScriptedBackend

STAGES = ("queued", "loading", "prefill", "decode")
DELAY = 0.3


class Gate:
    """Holds the work up at one place."""

    def __init__(self, place):
        self.place, self.reached, self.opened = place, asyncio.Event(), asyncio.Event()

    async def at(self, place):
        if place == self.place:
            self.reached.set()
            await self.opened.wait()

    def backend(self, *given, **named):
        return Gated(self, *given, **named)


class Gated(ScriptedBackend):
    def __init__(self, gate, *given, **named):
        super().__init__(*given, **named)
        self.gate = gate

    async def load(self, version):
        await self.gate.at("loading")
        return await super().load(version)

    async def generate(self, *given):
        await self.gate.at("queued")
        scheduled_at = time.monotonic()
        await self.gate.at("prefill")
        async for chunk in super().generate(*given):
            yield replace(chunk, scheduled_at=scheduled_at, preemptions=2, cached_tokens=1)
            await self.gate.at("decode")


async def waits_for(fleet, cause):
    while (wait := (await fleet.status()).oldest_wait) is None or wait.cause != cause:
        await asyncio.sleep(0.02)
    return wait.seconds


def assert_adds_up(timing, began, ended, at_least):
    total = sum(getattr(timing, stage) for stage in STAGES)
    assert timing.queued > 0  # So the stages were not more than the whole.
    assert at_least <= total <= ended - began


@pytest.mark.parametrize("stage", STAGES)
async def test_a_delay_shows_in_its_own_stage(tmp_path, stage):
    async with cluster(tmp_path, 0) as (fleet, door):
        fleet.make_backend = (gate := Gate(stage)).backend
        replica = fleet.add_replica()
        await fleet.publish(1)
        began, running = time.monotonic(), asyncio.create_task(door.run(request(policy="p", n=2)))
        await until(lambda: gate.reached.is_set() and fleet.groups[replica].running_samples)
        held_from = time.monotonic()
        if cause := {"loading": "version", "prefill": "prefill"}.get(stage):
            await waits_for(fleet, cause)
        await asyncio.sleep(DELAY)
        held = time.monotonic() - held_from
        gate.opened.set()
        timing = (await running).groups[0].timing
    assert getattr(timing, stage) >= held
    assert_adds_up(timing, began, time.monotonic(), held)
    assert (timing.replica, timing.preemptions, timing.cached_tokens) == (replica, 4, 1)
    assert 0 < time.time() - timing.started_at < 600


async def test_the_stages_add_up_across_a_lost_replica(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "_RETRY_SECONDS", DELAY)
    async with cluster(tmp_path) as (fleet, door):
        began, running = time.monotonic(), await start(fleet, door, max_tokens=600)
        fleet.groups["replica-0"].backend.dead = True
        timing = (await running).groups[0].timing
    # Each token takes the scripted engine 2 ms, and up to four of each attempt are its prefill.
    assert timing.decode >= 592 * 0.002
    assert timing.queued >= DELAY
    assert_adds_up(timing, began, time.monotonic(), DELAY + 600 * 0.002)
    assert timing.replica == "replica-1"


@pytest.mark.parametrize("cause", ["replica", "pause", "room"])
async def test_the_status_names_what_the_oldest_request_waits_for(tmp_path, cause):
    async with cluster(tmp_path, int(cause != "replica"), card={"max_sequences": 1}) as made:
        fleet, door = made
        assert (await fleet.status()).oldest_wait is None
        if cause == "pause":
            await fleet.call("PauseFleet")
        if cause == "room":
            fleet.groups["replica-0"].backend._seats._free = 8
        began = time.monotonic()
        running = asyncio.create_task(door.run(request([[1]] * 9, max_tokens=90_000)))
        assert 0 < await waits_for(fleet, cause) < time.monotonic() - began
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running


def test_rates_are_those_of_the_last_ten_seconds(monkeypatch):
    activity, status = Activity(), ReplicaStatus(id="a", state="ready", node="here", pid=0)
    for second in range(30):
        late = max(0, second - 15)
        status.generated_tokens = 1000 * (second - late) + 7 * late
        counts = {"vllm:prefix_cache_queries": 100 * second, "vllm:prefix_cache_hits": 25 * late}
        used = GaugeMetricFamily("vllm:kv_cache_usage_perc", "", 0.5)
        activity.note_engine([used, *(CounterMetricFamily(k, "", v) for k, v in counts.items())])
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda second=second: second)
            activity.describe(status)
    assert (status.tokens_per_second, status.cache_hits, status.cache_used) == (7, 0.25, 0.5)
