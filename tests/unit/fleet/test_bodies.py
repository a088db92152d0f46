import asyncio
import pickle
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import ray
from ray.serve._private import replica
from ray.serve._private.common import StreamingHTTPRequest

from rollserve.fleet import bodies

WHOLE = {"type": "http.request", "body": b"all", "more_body": False}
PART = {"type": "http.request", "body": b"some", "more_body": True}
GONE = {"type": "http.disconnect"}


@pytest.fixture
def find_proxy(monkeypatch):
    for owner, name in (
        (replica, "ASGIReceiveProxy"),
        (StreamingHTTPRequest, "receive_asgi_messages"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    bodies.take_first_pieces()
    monkeypatch.setattr(ray, "get_actor", find := Mock())
    return find


async def arrive(find_proxy, early, late):
    """Through Serve's own unpacking. Gives the handler's `receive`, and the task that fetches."""
    unread = asyncio.Queue()
    for message in early:
        unread.put_nowait(message)
    await bodies.SendFirstPiece(app := AsyncMock())({"type": "http"}, unread.get, None)
    scope, rest, _ = app.call_args.args
    for message in late:
        unread.put_nowait(message)

    async def fetch(_):
        return pickle.dumps([await rest()])

    find_proxy.return_value.receive_asgi_messages.remote = fetch
    request = pickle.loads(pickle.dumps(StreamingHTTPRequest(scope, proxy_actor_name="proxy")))
    metadata = SimpleNamespace(is_http_request=True)
    (_, receive), _ = replica.ReplicaBase._unpack_proxy_args(None, metadata, (request,), {})
    fetching = asyncio.create_task(receive.fetch_until_disconnect())
    await asyncio.sleep(0)
    return receive, fetching


async def test_a_whole_body_costs_no_call_until_a_stream_listens_for_the_end(find_proxy):
    receive, fetching = await arrive(find_proxy, [WHOLE], [GONE])
    assert await receive() == WHOLE
    await asyncio.sleep(0)
    find_proxy.assert_not_called()
    assert await receive() == GONE
    await fetching


@pytest.mark.parametrize("early", [0, 1, 2])
async def test_any_other_body_is_fetched_at_once_and_in_order(find_proxy, early):
    messages = [PART, WHOLE, GONE]
    receive, fetching = await arrive(find_proxy, messages[:early], messages[early:])
    find_proxy.assert_called_once()
    await fetching
    assert [await receive() for _ in messages] == messages


async def test_a_caller_that_has_left_reaches_no_ingress():
    gone = AsyncMock(return_value=GONE)
    await bodies.SendFirstPiece(app := AsyncMock())({"type": "http"}, gone, None)
    app.assert_not_called()
