"""Runs in Serve's proxy, and bounds what it holds for readers that fall behind.

Serve cannot slow a reply down: what a reader has not taken piles up in the proxy, unseen. Here it
is taken at once and counted, and past the limit the reader that is furthest behind is dropped.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, ClassVar

import grpc
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollserve.core import limits

# Its bytes aside.
_ITEM_BYTES = 512


class DroppedError(ConnectionError):
    """The reader was too far behind."""


class Backlog:
    """Between one reply's source, which runs as a task of its own, and its reader."""

    _open: ClassVar[set["Backlog"]] = set()
    _total_bytes: ClassVar[int] = 0

    def __init__(self, source: Callable[["Backlog"], Coroutine[Any, Any, None]]) -> None:
        self._items: deque[tuple[Any, int]] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()
        self._open.add(self)
        self._source = asyncio.create_task(source(self))
        self._source.add_done_callback(lambda _: self._changed.set())

    def put(self, item: Any, size: int) -> None:
        if self in self._open:
            self._items.append((item, size + _ITEM_BYTES))
            self._count(size + _ITEM_BYTES)
            self._changed.set()
        while self._total_bytes > limits.UNREAD_BYTES:
            max(self._open, key=lambda backlog: backlog._bytes).close()

    async def read(self) -> AsyncGenerator[Any]:
        while self in self._open:
            if self._items:
                item, size = self._items.popleft()
                self._count(-size)
                yield item
            elif self._source.done():
                self._source.result()
                return
            else:
                self._changed.clear()
                await self._changed.wait()
        raise DroppedError(
            f"readers left {limits.UNREAD_BYTES // limits.MIB} MiB unread, and this one the most"
        )

    def close(self) -> None:
        """Also aborts the rollout, if it is still running."""
        self._open.discard(self)
        self._items.clear()
        self._count(-self._bytes)
        self._source.cancel()
        self._changed.set()

    def _count(self, size: int) -> None:
        self._bytes += size
        Backlog._total_bytes += size


class BoundedHttp:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def source(backlog: Backlog) -> None:
            async def put(message: Message) -> None:
                backlog.put(message, len(message.get("body", b"")))

            await self._app(scope, receive, put)

        backlog = Backlog(source)
        try:
            async with aclosing(backlog.read()) as messages:
                async for message in messages:
                    await send(message)
        finally:
            backlog.close()


def bounded_stream(
    handler: Callable[[Any, Any], AsyncGenerator[bytes]],
) -> Callable[[Any, Any], AsyncGenerator[bytes]]:
    """Wraps the handler of a streaming gRPC method."""

    async def bounded(request: Any, context: Any) -> AsyncGenerator[bytes]:
        async def source(backlog: Backlog) -> None:
            async for message in handler(request, context):
                backlog.put(message, len(message))

        backlog = Backlog(source)
        context.add_done_callback(lambda _: backlog.close())
        try:
            async with aclosing(backlog.read()) as messages:
                async for message in messages:
                    yield message
        except DroppedError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        finally:
            backlog.close()

    return bounded
