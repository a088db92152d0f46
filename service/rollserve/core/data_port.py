"""Plain HTTP on threads, for weights. Through Serve, each byte is copied several times.
uvicorn reads a body in small pieces, and on two cores took 0.5 GiB/s where `http.server` takes 2.

A port's owner gives out a token for one scope, such as an upload. A caller sends neither that token
nor any weights until the port has shown that it knows the token: on another network, the same
address is another machine.
"""

import errno
import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from weakref import WeakValueDictionary

from pydantic import ValidationError

from rollserve.core import limits
from rollserve.core.results import ErrorInfo, ErrorReply
from rollserve.errors import RollserveError, TooLargeError, UnauthorizedError

Handle = Callable[[str, str, memoryview], Any]
"""From a call's scope, name and body to the reply's. It blocks."""

_GREETING_SECONDS = 1.0
_SILENCE_SECONDS = 60.0
_CONNECTIONS = 256
_BODIES = 32
_BODY_BYTES = limits.PART_BYTES + 1024


class NoAnswerError(Exception):
    """The port cannot be used from here, so take another way."""


def _sign(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


@dataclass(frozen=True)
class Access:
    """Calls block."""

    host: str
    port: int
    scope: str
    token: str

    def greet(self) -> None:
        proof = self._request("GET", "", (), {}, _GREETING_SECONDS)
        if proof != _sign(self.token, "proof").encode():
            raise NoAnswerError("another program has that address")

    def call(self, name: str, *pieces: Any) -> bytes:
        headers = {"Authorization": self.token, "Content-Length": str(sum(map(len, pieces)))}
        return self._request("POST", name, pieces, headers, _SILENCE_SECONDS)

    def _request(
        self, method: str, name: str, body: Any, headers: dict[str, str], seconds: float
    ) -> bytes:
        try:
            with closing(HTTPConnection(self.host, self.port, seconds)) as connection:
                connection.request(method, f"/{self.scope}/{name}", body or None, headers)
                reply = connection.getresponse()
                data = reply.read(_BODY_BYTES if method == "GET" else None)
            if reply.status != 200 and method == "POST":
                error = ErrorReply.model_validate_json(data).error.exception()
                raise NoAnswerError(error) if isinstance(error, UnauthorizedError) else error
        except (HTTPException, OSError, ValidationError) as error:
            raise NoAnswerError(error) from None
        return data


class DataPort(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = _CONNECTIONS

    def __init__(self, host: str, ports: Iterable[int], handle: Handle) -> None:
        """Serves on the first of `ports` that is free, where 0 is any."""
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.handle, self.bodies = handle, threading.Semaphore(_BODIES)
        self._secret, self._room = secrets.token_hex(32), threading.Semaphore(_CONNECTIONS)
        self._own_bodies: WeakValueDictionary[str, threading.Semaphore] = WeakValueDictionary()
        self._choosing = threading.Lock()
        for port in ports:
            try:
                super().__init__((host, port), _Call)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                threading.Thread(target=self.serve_forever, daemon=True).start()
                return
        raise OSError(errno.EADDRINUSE, "all of the data ports are taken")

    def access(self, host: str, scope: str) -> Access:
        return Access(host, self.server_address[1], scope, _sign(self._secret, scope))

    @contextmanager
    def buffer(self, scope: str) -> Iterator[None]:
        """Beside the shared ones each scope has its own, so a frozen sender stops no other."""
        with self._choosing:
            own = self._own_bodies.setdefault(scope, threading.Semaphore())
        is_shared = self.bodies.acquire(blocking=False)
        try:
            with nullcontext() if is_shared else own:
                yield
        finally:
            if is_shared:
                self.bodies.release()

    def verify_request(self, *_: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        except OSError:  # The caller has gone.
            pass
        finally:
            self._room.release()


class _Call(BaseHTTPRequestHandler):
    server: DataPort
    timeout = _SILENCE_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._reply(200, _sign(self._target()[0].token, "proof").encode())

    def do_POST(self) -> None:
        (access, name), size = self._target(), self.headers.get("Content-Length", "")
        try:
            given = self.headers.get("Authorization", "")
            if not hmac.compare_digest(given.encode(), access.token.encode()):
                raise UnauthorizedError("the token is missing or wrong")
            if not (size.isdecimal() and len(size) < 10 and int(size) <= _BODY_BYTES):
                raise TooLargeError("the body must declare its size, and be at most one part")
            with self.server.buffer(access.scope):
                if len(body := self.rfile.read(int(size))) == int(size):
                    self._reply(200, self.server.handle(access.scope, name, memoryview(body)))
        except RollserveError as error:
            reply = ErrorReply(error=ErrorInfo.of(error))
            self._reply(error.status, reply.model_dump_json().encode())

    def log_message(self, *_: Any) -> None: ...

    def _target(self) -> tuple[Access, str]:
        scope, _, name = self.path.removeprefix("/").partition("/")
        return self.server.access("", scope), name

    def _reply(self, status: int, data: Any) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
