"""What every REST route gets: keys, size limits, strict JSON and one error shape."""

import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, get_args

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from rollserve.api.encoding import is_last, json_chunks
from rollserve.api.parsing import parse_body
from rollserve.api.service import Service
from rollserve.core import calls, limits
from rollserve.core.caller import Caller, Role
from rollserve.core.episodes import KEY_PREFIX
from rollserve.core.requests import RolloutRequest, Sampling
from rollserve.core.results import ErrorInfo, ErrorReply
from rollserve.core.schema import Output, parse_json
from rollserve.core.sharing import working_for
from rollserve.errors import (
    DRAINING_HEADER,
    BadRequestError,
    ForbiddenError,
    NotFoundError,
    QueueDrainingError,
    RollserveError,
    TooLargeError,
    describe,
)
from rollserve.ingress.rollout import Rollout
from rollserve.logs import for_caller
from rollserve.store.episodes import Head

HEARTBEAT = b": heartbeat\n\n"

# Agents are given a URL with /v1 or without, so these are served under both.
_AGENTS_PATHS = ("/chat/completions", "/responses", "/messages", "/models")
_SAMPLING_PATHS = ("/v1/", "/inference/v1/", "/tokenize", "/detokenize", *_AGENTS_PATHS)
_AGENTS_OWN = {"max_tokens", "stop", "logprobs", "structured_outputs"}
_EPISODES_OWN = Sampling.model_fields.keys() - _AGENTS_OWN | {"on_update", "request_id"}
_RETRY_AFTER = {"Retry-After": "1"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY_AFTER, 503: _RETRY_AFTER}


class _Anything(PathConvertor):
    """Lets a name with a slash or a newline reach the check that refuses it."""

    regex = "(?s:.*)"


register_url_convertor("anything", _Anything())


def json_reply(content: str | bytes, status: int = 200) -> Response:
    return Response(content, status, _ERROR_HEADERS.get(status), "application/json")


def reply(output: Output, status: int = 200) -> Response:
    return json_reply(output.model_dump_json(exclude_none=True), status)


async def lazy_reply(data: Any) -> Response:
    """A long one is sent as it is encoded."""
    first = await anext(chunks := json_chunks(data))
    return json_reply(first) if is_last(first) else _Stream(first, chunks, "application/json")


async def patient_reply(beats: AsyncGenerator[Any], whole: Callable[[], Any]) -> Response:
    """`whole` once `beats` has ended. Each None among them sends a space, which keeps a client
    from timing out. After the first of those, an error can only break the connection."""

    async def chunks() -> AsyncGenerator[bytes]:
        async with aclosing(beats):
            async for beat in beats:
                if beat is None:
                    yield b" "
        async for chunk in json_chunks(whole()):
            yield chunk

    first = await anext(rest := chunks())
    if first != b" " and is_last(first):
        await rest.aclose()
        return json_reply(first)
    return _Stream(first, rest, "application/json")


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


class Call(Request):
    """A request whose key has been checked, and whose body has a limit."""

    def __init__(
        self, request: Request, caller: Caller, episode: Head | None, limit: int, body_model: Any
    ) -> None:
        self.service: Service = request.app.state.service
        self.caller, self.episode = caller, episode
        self._received_at = time.monotonic()
        self._body_model = body_model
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
        """Already as the route's model, which FastAPI would build on the event loop."""
        decode: Any = partial(parse_json, what="the body")
        if self.episode is not None:
            decode = partial(_read_known, self._body_model)
        return await parse_body(self._body_model, decode, await self.body())

    async def answer(self, call: calls.Call[calls.R]) -> calls.R:
        output: calls.R = await self.service.answer(call, self.caller)
        return output

    def rollout(self, request: RolloutRequest, live: bool = False) -> Rollout:
        return Rollout(self.service.ingress, request, self.caller, self._received_at, live)


def _read_known(kind: Any, body: bytes) -> Any:
    """An episode has its own sampling, so neither the agent's nor an unknown field counts."""
    given = parse_json(body, "the body")
    known = kind.model_fields.keys() - _EPISODES_OWN | {"previous_response_id", "conversation"}
    return {k: v for k, v in given.items() if k in known} if isinstance(given, dict) else given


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
        limit = limits.MULTIPART_BYTES if self.path.endswith("/versions") else limits.REQUEST_BYTES
        declared = self.body_field.field_info.annotation if self.body_field else None
        body_model = next(iter(get_args(declared)), declared)

        async def guarded(request: Request) -> Response:
            try:
                caller, episode = await self._identify(request)
                working_for.set(caller.name)
                return await handle(Call(request, caller, episode, limit, body_model))
            except Exception as error:
                refusal = self.refuse(error)
                if isinstance(error, QueueDrainingError):
                    refusal.headers[DRAINING_HEADER] = "1"
                return refusal

        return guarded

    async def _identify(self, request: Request) -> tuple[Caller, Head | None]:
        service: Service = request.app.state.service
        given = (request.headers.get(name, "") for name in ("authorization", "x-api-key"))
        key = next(
            (e for e in (e.rpartition(" ")[2] for e in given) if e.startswith(KEY_PREFIX)), None
        )
        if key is None:
            return service.auth.check(self.authorization(request), self.role), None
        episode = await service.episodes.authenticate(key)
        if not self.path.removeprefix("/v1").startswith(_AGENTS_PATHS):
            raise ForbiddenError("an episode's key opens only chats, responses and messages")
        return service.auth.named(episode.caller), episode

    refuse = staticmethod(error_reply)

    @property
    def role(self) -> Role:
        return "sampler" if self.path.startswith(_SAMPLING_PATHS) else "admin"

    @staticmethod
    def authorization(request: Request) -> str | None:
        return request.headers.get("authorization")


def guarded_router(route_class: type[GuardedRoute] = GuardedRoute) -> APIRouter:
    return APIRouter(
        route_class=route_class,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # Only tells /docs about the key.
        responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
    )


class _Stream(StreamingResponse):
    """It closes its source however the reply ends."""

    def __init__(self, first: bytes, rest: AsyncGenerator[bytes], media_type: str) -> None:
        async def chunks() -> AsyncGenerator[bytes]:
            yield first
            async for chunk in rest:
                yield chunk

        self._rest = rest
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(chunks(), headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):
            await super().__call__(scope, receive, send)


async def event_stream(
    events: AsyncGenerator[bytes], on_error: Callable[[Exception], bytes]
) -> Response:
    """Server-sent events. An error before the first is raised, and so gets its own status."""

    async def guarded() -> AsyncGenerator[bytes]:
        async with aclosing(events):
            yield await anext(events)
            try:
                async for event in events:
                    yield event
            except Exception as error:
                yield on_error(error)

    return await stream_reply(guarded(), "text/event-stream")


async def stream_reply(chunks: AsyncGenerator[bytes], media_type: str) -> Response:
    return _Stream(await anext(chunks), chunks, media_type)
