import asyncio

import pytest

from rollserve.api.backlog import Backlog, BoundedHttp, DroppedError
from rollserve.core import limits


async def test_the_reader_furthest_behind_is_dropped_and_the_others_get_all(monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_BYTES", 100_000)
    sent, resumed, received = {}, asyncio.Event(), []

    async def app(scope, receive, send):
        for sent[scope] in range(1, 501):
            await send({"body": bytes(1000)})
            await asyncio.sleep(0)

    async def keep_up(message):
        received.append(message)

    stalled = asyncio.create_task(BoundedHttp(app)("stalled", None, lambda _: resumed.wait()))
    await BoundedHttp(app)("healthy", None, keep_up)
    assert (len(received), Backlog._total_bytes) == (500, 0)
    assert sent["stalled"] < 100
    resumed.set()
    with pytest.raises(DroppedError):
        await stalled


async def test_a_sources_error_follows_what_it_sent():
    async def source(backlog):
        backlog.put("first", 1)
        raise KeyError

    items = (backlog := Backlog(source)).read()
    assert await anext(items) == "first"
    with pytest.raises(KeyError):
        await anext(items)
    backlog.close()
