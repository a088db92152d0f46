"""What every REST route gets: keys, size limits, strict JSON and one error shape."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from rollserve.api.service import Service
from rollserve.core import limits
from rollserve.core.results import ErrorInfo, ErrorReply
from rollserve.core.schema import Output, parse_json
from rollserve.errors import (
    BadRequestError,
    NotFoundError,
    RollserveError,
    TooLargeError,
    describe,
)
from rollserve.logs import for_caller

HEARTBEAT = ": heartbeat\n\n"

_SAMPLING_PATHS = ("/v1/", "/inference/v1/", "/tokenize", "/detokenize")
_RETRY_AFTER = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}


class _Anything(PathConvertor):
    """Lets a name with a slash or a newline reach the check that refuses it."""

    regex = "(?s:.*)"


register_url_convertor("anything", _Anything())


async def _service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


ServiceOf = Annotated[Service, Depends(_service_of)]


def json_reply(content: str | bytes, status: int = 200) -> Response:
    return Response(content, status, _ERROR_HEADERS.get(status), "application/json")


def reply(output: Output, status: int = 200) -> Response:
    return json_reply(output.model_dump_json(exclude_none=True), status)


def error_reply(error: BaseException) -> Response:
    known, status = understood(error)
    return reply(ErrorReply(error=ErrorInfo.of(known)), status)


def understood(error: BaseException) -> tuple[RollserveError, int]:
    """Any error as one of ours, with its HTTP status."""
    known = _as_ours(error)
    own_status = isinstance(error, HTTPException) and not error.__cause__
    return known, getattr(error, "status_code", 0) if own_status else known.status


def _as_ours(error: BaseException) -> RollserveError:
    match error:
        case HTTPException(__cause__=RollserveError() as cause):
            return cause
        case HTTPException(status_code=404):
            return NotFoundError("there is no such route; see /docs")
        case HTTPException():
            return BadRequestError(error.detail)
        case RequestValidationError(body=bytes()):
            return BadRequestError("send the body with 'Content-Type: application/json'")
        case RequestValidationError():
            problems = [
                {**problem, "loc": problem["loc"][1:] or ["body"]} for problem in error.errors()
            ]
            return BadRequestError(describe(problems))
        case ClientDisconnect():
            return BadRequestError("the caller disconnected")
    return for_caller(error)


class _BoundedRequest(Request):
    def __init__(self, request: Request, limit: int) -> None:
        received = 0

        async def receive() -> Message:
            nonlocal received
            message = await request.receive()
            received += len(message.get("body", b""))
            _check_size(received, limit)
            return message

        declared = request.headers.get("content-length", "")
        _check_size(int(declared) if declared.isdecimal() else 0, limit)
        super().__init__(request.scope, receive)

    async def json(self) -> Any:
        return parse_json(await self.body(), "the body")


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"the body is over this route's limit of {limit // limits.MIB} MiB; split a large "
            "rollout, and send a large adapter in parts"
        )


class GuardedRoute(APIRoute):
    """Checks the key before reading the body. The path decides which key, so none is forgotten."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        admin = not self.path.startswith(_SAMPLING_PATHS)
        limit = limits.MULTIPART_BYTES if self.path.endswith("/versions") else limits.REQUEST_BYTES

        async def guarded(request: Request) -> Response:
            try:
                request.app.state.service.gate.check(request.headers.get("authorization"), admin)
                return await handle(_BoundedRequest(request, limit))
            except Exception as error:
                return self.refuse(error)

        return guarded

    refuse = staticmethod(error_reply)


def guarded_router(route_class: type[GuardedRoute] = GuardedRoute) -> APIRouter:
    return APIRouter(
        route_class=route_class,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # Only tells /docs about the key.
        responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
    )


class EventStream(StreamingResponse):
    """Server-sent events. It closes their source however the reply ends."""

    def __init__(self, first: str, rest: AsyncGenerator[str]) -> None:
        async def lines() -> AsyncGenerator[str]:
            yield first
            async for line in rest:
                yield line

        self._rest = rest
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(lines(), headers=headers, media_type="text/event-stream")

    @classmethod
    async def open(cls, events: AsyncGenerator[str], on_error: Callable[[Exception], str]) -> Self:
        """An error before the first event is raised, and so gets its own status."""

        async def guarded() -> AsyncGenerator[str]:
            async with aclosing(events):
                yield await anext(events)
                try:
                    async for event in events:
                        yield event
                except Exception as error:
                    yield on_error(error)

        return cls(await anext(rest := guarded()), rest)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await super().__call__(scope, receive, send)
