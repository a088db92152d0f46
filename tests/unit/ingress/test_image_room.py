"""Images at URLs are fetched only as earlier ones are done with."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager

import psutil
import pytest

from rollserve.core.inputs import Image, ModelInput
from rollserve.core.limits import MIB
from rollserve.core.results import ImagePlace
from rollserve.ingress import image_room, registry_client
from tests.support.in_process import cluster, request, until

PLACE = ImagePlace(start=0, end=1, width=1, height=1)


@asynccontextmanager
async def seeing(folder, size, seats=1):
    """Gives a prompt whose image has that size, and `ahead` for each fetch: how many were held."""
    ahead, card = [], {"max_sequences": seats, "max_images": 1}

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        ahead.append(len(ahead) - fleet.delivered // 2)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (size, b"x" * size))
        writer.close()

    def encode(prompt, _, files):
        return ModelInput(prompt.token_ids, (Image(files[0], "", PLACE),)), None

    async with (
        cluster(folder, card=card, image_hosts=["127.0.0.1"]) as (fleet, door),
        await asyncio.start_server(serve, "127.0.0.1") as server,
    ):
        fleet.jobs, door.service.ingress.tokenizer._encode_with_images = deque(maxlen=1), encode
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        yield fleet, door, {"token_ids": [1], "images": [url]}, ahead


def start(door, prompts, caller="api", **options):
    asked = request(prompts, **{"max_tokens": 2} | options)
    return asyncio.ensure_future(door.open(asked, caller).result())


@pytest.fixture
def room_for_four(monkeypatch):
    monkeypatch.setattr(image_room, "_BYTES", 4000)
    monkeypatch.setattr(image_room, "_FIRST_FETCHES", 2)


@pytest.mark.parametrize("each", [1, 4, 40])
async def test_few_are_held_however_the_prompts_are_sent(tmp_path, room_for_four, each):
    async with seeing(tmp_path, 1000) as (_, door, prompt, ahead):
        done = await asyncio.gather(*(start(door, [prompt] * each) for _ in range(40 // each)))
    assert max(ahead) <= 10
    images = [image.data for _, own in done for group in own for image in group.prompt.images]
    assert images == [b""] * 40


async def test_a_full_room_holds_back_no_other_key_and_is_free_after_a_disconnect(
    tmp_path, room_for_four
):
    async with seeing(tmp_path, 1000) as (fleet, door, prompt, ahead):
        fleet.groups.clear()  # No replica takes them.
        batch = start(door, [prompt] * 40)
        rooms = door.service.ingress.tokenizer._image_rooms
        await until(lambda: sum(room.held for room in rooms.values()) == 4000)
        same, other = start(door, [prompt]), start(door, [prompt], "other")
        await until(lambda: len(ahead) == 5)
        batch.cancel()
        fleet.add_replica()
        await asyncio.gather(same, other)
        assert len(ahead) == 6


async def test_a_pause_settles_and_those_that_waited_start_on_its_push(tmp_path, room_for_four):
    async with seeing(tmp_path, 1000) as (fleet, door, prompt, _):
        await fleet.publish(1)
        batch = start(door, [prompt] * 8, policy="p", max_tokens=100)
        await until(lambda: fleet.delivered)
        assert (await fleet.call("PauseFleet", mode="keep")).settled
        late = [start(door, [prompt], policy="p") for _ in range(8)]
        await until(lambda: len(fleet._leases) == 9)
        await fleet.publish(2)
        await fleet.call("ResumeFleet")
        await batch
        assert [[*each.metadata] for each, _ in await asyncio.gather(*late)] == [["2"]] * 8


@pytest.mark.long
@pytest.mark.parametrize("each", [16_384, 1])  # A later run would reuse a larger one's memory.
async def test_four_gibibytes_of_images_take_under_a_fifth_of_that(tmp_path, monkeypatch, each):
    monkeypatch.setattr(registry_client, "_REPORT_SECONDS", 1.0)  # As outside these tests.
    async with seeing(tmp_path, MIB // 4, seats=64) as (fleet, door, prompt, ahead):
        await start(door, [prompt])
        fleet.groups.clear()
        before = peak = psutil.Process().memory_info().rss
        done = asyncio.gather(*(start(door, [prompt] * each) for _ in range(16_384 // each)))
        await until(lambda: len(ahead) > 1024)
        fleet.add_replica()
        while not (await asyncio.wait([done], timeout=0.1))[0]:
            peak = max(peak, psutil.Process().memory_info().rss)
    print(f"{each} prompts a request: {(peak - before) // MIB} MiB")
    assert {str(group.error) for _, groups in done.result() for group in groups} == {"None"}
    assert peak - before < 800 * MIB
