"""One key takes all that it may of a resource, and another's small call still gets its turn."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rollserve import logs
from rollserve.core import calls, data_port, limits, pacing
from rollserve.core.caller import ADMIN, Caller
from rollserve.core.sharing import working_for
from rollserve.errors import OverloadedError
from rollserve.registry import space
from rollserve.settings import Settings
from rollserve.store.bucket import Bucket
from rollserve.store.episodes import entry_key
from tests.support.adapters import CONFIG, weights
from tests.support.dialects import chat, poster
from tests.support.in_process import cluster, request, until
from tests.support.talking import connect, talking

GREEDY, MODEST = (Caller(name=name, role="trainer", min_priority=-1) for name in ("a", "b"))


@pytest.mark.parametrize("limit", ["samples", "rollouts"])
async def test_a_full_queue(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, "ROLLOUTS_PER_INGRESS", 2 if limit == "rollouts" else 99)
    most = 16 if limit == "samples" else 99
    async with cluster(tmp_path, max_queued_samples=most) as (fleet, door):
        long = request(n=8, max_tokens=90_000)
        running = [asyncio.create_task(door.run(long, GREEDY)) for _ in range(2)]
        await until(lambda: len(fleet.jobs) == 2)
        with pytest.raises(OverloadedError):
            await door.run(request(), GREEDY)
        assert (await door.run(request(), MODEST)).groups[0].samples
        assert all(each.cancel() for each in running)


@pytest.mark.parametrize("limit", ["UPLOADS", "HOLDS"])
async def test_uploads_and_pins(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 8)
    monkeypatch.setattr(limits, "UPLOAD_YIELD_SECONDS", 3600)
    async with cluster(tmp_path, 0) as (fleet, door):

        def take(caller):
            upload = calls.BeginUpload(policy=caller.name, config=CONFIG, size=9)
            pin = calls.AddPin(policy=caller.name)
            return door.service.answer(upload if limit == "UPLOADS" else pin, caller)

        for caller in (GREEDY, MODEST):
            await fleet.publish(1, caller.name)
        for _ in range(8):
            await take(GREEDY)
        with pytest.raises(OverloadedError):
            await take(GREEDY)
        assert await take(MODEST)


async def test_slots(tmp_path):
    async with cluster(tmp_path) as (fleet, door):
        for place in range(17):
            await fleet.publish(1, f"p{place}")
        asked = (request(policy=f"p{place}", max_tokens=200) for place in range(16))
        running = [asyncio.create_task(door.run(each, GREEDY)) for each in asked]
        await until(lambda: len(fleet.jobs) == 16)
        before = sum(each.done() for each in running)
        await door.run(request(policy="p16", max_tokens=1), MODEST)
        assert sum(each.done() for each in running) <= before + fleet.record.card.max_loras + 1
        await asyncio.gather(*running)


async def test_an_urgent_caller_gets_its_full_weights_before_a_long_batch_ends(tmp_path):
    async with cluster(tmp_path, full_weights=True, card={"max_sequences": 2}) as (fleet, door):
        await fleet.publish(1)
        batch = request([[1]] * 60, policy="p", max_tokens=50)
        running = asyncio.create_task(door.run(batch, GREEDY))
        await until(lambda: fleet.jobs)
        await fleet.publish(2)
        await door.run(request(policy="p", max_tokens=1, priority=-1), MODEST)
        assert not running.done()
        assert {span.version for e in (await running).groups for span in e.samples[0].versions} == {
            1
        }


async def test_threads():
    order, released = [], threading.Event()

    async def work(name):
        working_for.set(name)
        await pacing.offload(pacing.LARGE_SIZE + 1, lambda: released.wait() and order.append(name))

    working = asyncio.gather(*map(work, "a" * 20 + "b"))
    await asyncio.sleep(0)
    released.set()
    await working
    assert order.index("b") <= 2


def test_frozen_trainers_at_the_data_port():
    port = data_port.DataPort("127.0.0.1", [0], lambda *_: b"ok")
    frozen = port.access("127.0.0.1", "frozen")
    head = f"POST /frozen/1 HTTP/1.1\r\nAuthorization: {frozen.token}\r\nContent-Length: 9\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(data_port._BODIES + 1):
            stack.enter_context(socket.create_connection(port.server_address)).send(head.encode())
        while port.bodies._value:
            pass
        assert port.access("127.0.0.1", "other").call("1", b"data") == b"ok"
        assert not port.bodies._value
    port.shutdown()


def test_the_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_FILE_BYTES", 1000)
    for name in ("handlers", "propagate", "level"):
        log = logging.getLogger("rollserve")
        monkeypatch.setattr(log, name, getattr(log, name))
    logs.start(Settings(model="m", log_file=str(tmp_path / "log")), "ingress")
    for number in range(100):
        logs.tell("line", number=number)
    lines = [e for name in ("log.1", "log") for e in (tmp_path / name).read_text().splitlines()]
    assert [json.loads(each)["number"] for each in lines] == list(range(100 - len(lines), 100))
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) < 2400


@pytest.mark.parametrize("kind", ["adapters", "episodes"])
async def test_the_stores_disk(tmp_path, monkeypatch, kind):
    size = len(weights(1))

    def disk_usage(_):
        files = [*tmp_path.glob("parts/*/*"), *tmp_path.glob("episodes/turns/*/*")]
        return SimpleNamespace(total=20 * size, free=(20 - len(files)) * size)

    monkeypatch.setattr(space.shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(space, "_MEASURE_SECONDS", -1)
    async with cluster(tmp_path, 0, keep_versions=99) as (fleet, door):

        async def take(caller):
            if kind == "adapters":
                push = calls.Push(policy="p", config=CONFIG, weights=weights(1))
                return await door.service.answer(push, caller)
            opened = await door.service.answer(calls.OpenEpisode(), caller)
            return Bucket(str(tmp_path)).create(entry_key(opened.episode_id, 0), bytes(size))

        for _ in range(15 + (kind == "episodes")):
            await take(GREEDY)
        fleet.restart_registry()
        with pytest.raises(OverloadedError, match="nearly full"):
            await take(GREEDY)
        assert await take(MODEST)
        assert await take(ADMIN)


async def test_open_episodes_stop_short_of_filling_the_disk(tmp_path, monkeypatch):
    disk = SimpleNamespace(total=10**9, free=10**9)
    monkeypatch.setattr(space.shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr(space, "_MEASURE_SECONDS", -1)
    async with talking(tmp_path, lambda *_: "</think>Yes") as (_, door):
        _, http = connect(door)
        opened = [await door.service.answer(calls.OpenEpisode(), each) for each in (GREEDY, MODEST)]

        def turn(episode, words):
            return chat(poster(http, episode.key), [{"role": "user", "content": words}], False)

        await turn(opened[0], "many words " * 9000)
        await turn(opened[1], "few")
        disk.free = 1000
        await until(lambda: door.service.ingress.registry.state.out_of_space)
        with pytest.raises(AssertionError, match="nearly full"):
            await turn(opened[0], "more")
        assert await turn(opened[1], "more")


async def test_open_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_EPISODES", 1)
    async with cluster(tmp_path, 0) as (_, door):
        await door.service.answer(calls.OpenEpisode(), GREEDY)
        with pytest.raises(OverloadedError):
            await door.service.answer(calls.OpenEpisode(), GREEDY)
        assert await door.service.answer(calls.OpenEpisode(), MODEST)
