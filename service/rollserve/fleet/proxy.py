"""Runs in Serve's proxy, and limits the age of its connections.

Kubernetes moves only new connections to an upgrade's new cluster, and a busy trainer's never end.
"""

import os
import time
from collections import OrderedDict

from ray.serve._private import default_impl
from ray.serve._private.constants import DEFAULT_GRPC_SERVER_OPTIONS
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollserve.api.backlog import BoundedHttp
from rollserve.core import addresses
from rollserve.fleet.bodies import SendFirstPiece

HOST_VARIABLE = "_ROLLSERVE_GRPC_HOST"
"""Without it, Serve binds gRPC to every address, whatever its `host` is."""

_AGE_SECONDS = 20
_REMEMBERED = 65_536


class _ShortConnections:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._opened_at: OrderedDict[tuple[str, int], float] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", []), (b"connection", b"close")]
            await send(message)

        peer, now = scope.get("client") or ("", 0), time.monotonic()
        if old := now - self._opened_at.setdefault(peer, now) > _AGE_SECONDS:
            del self._opened_at[peer]
        elif len(self._opened_at) > _REMEMBERED:
            self._opened_at.popitem(last=False)
        await self._app(scope, receive, send_and_close if old else send)


def http_middleware() -> list[Middleware]:
    """What RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names. It runs before gRPC's server is made.

    Serve has no setting for that server's options. Calls in progress outlive the age.
    """
    DEFAULT_GRPC_SERVER_OPTIONS.append(("grpc.max_connection_age_ms", _AGE_SECONDS * 1000))
    if host := os.environ.get(HOST_VARIABLE):
        bind = default_impl.add_grpc_address
        default_impl.add_grpc_address = lambda server, address: bind(
            server, addresses.join(host, int(address.rpartition(":")[2]))
        )
    return [Middleware(_ShortConnections), Middleware(SendFirstPiece), Middleware(BoundedHttp)]
