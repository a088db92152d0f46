"""Lets a request's body travel with the call from Serve's proxy to the ingress.

Serve sends only the headers. For each request, the ingress then looks the proxy up by name, calls
it for the body, and calls it again to hear of a disconnect. Most bodies arrive in one piece, and
only a streamed reply listens for a disconnect: Serve cancels the handler anyway.
"""

import asyncio
from contextlib import suppress
from typing import Any

from ray.serve._private import replica
from ray.serve._private.common import StreamingHTTPRequest
from ray.serve._private.http_util import ASGIReceiveProxy
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_KEY = "rollserve.first_piece"
# A request whose body is later than this goes ahead, since its headers may get it refused.
_WAIT_SECONDS = 0.01

_find_proxy = StreamingHTTPRequest.receive_asgi_messages.fget


class SendFirstPiece:
    """Middleware for the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            with suppress(TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    scope[_KEY] = await receive()
                if scope[_KEY]["type"] == "http.disconnect":
                    return
        await self._app(scope, receive, send)


class _Receiver(ASGIReceiveProxy):
    def __init__(self, scope: Scope, *args: Any) -> None:
        super().__init__(scope, *args)
        self._first: Message | None = scope.pop(_KEY, None)
        self._wanted = asyncio.Event()
        if self._first is None or self._first.get("more_body"):
            self._wanted.set()  # Or the rest would pile up in the proxy.

    async def fetch_until_disconnect(self) -> None:
        await self._wanted.wait()
        await super().fetch_until_disconnect()

    async def __call__(self) -> Message:
        message, self._first = self._first, None
        if message is None:
            self._wanted.set()
        return message or await super().__call__()


def take_first_pieces() -> None:
    """For the ingress's process. It then turns to the proxy only for what did not come along."""
    replica.ASGIReceiveProxy = _Receiver
    StreamingHTTPRequest.receive_asgi_messages = property(
        lambda request: lambda metadata: _find_proxy(request)(metadata)
    )
