"""The gRPC methods, in the form that Ray Serve calls: by name, with a `grpc_context`.

Serve turns an exception into INTERNAL with a traceback, and passes a status on only together with
a message. So a failing method sets the status and then returns an empty message.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollserve.api.backlog import bounded_stream
from rollserve.api.encoding import Json, group_data, proto_pieces, result_data, scores_data
from rollserve.api.parsing import parse_body
from rollserve.api.service import Service
from rollserve.core import calls, limits
from rollserve.core.caller import Caller, Role
from rollserve.core.pacing import offload
from rollserve.core.requests import RolloutRequest, ScoreRequest
from rollserve.core.results import RolloutStart
from rollserve.core.schema import parse
from rollserve.core.sharing import working_for
from rollserve.errors import (
    DRAINING_HEADER,
    NotFoundError,
    QueueDrainingError,
    TooLargeError,
)
from rollserve.ingress import rollout
from rollserve.ingress.progress import GroupProgress
from rollserve.logs import for_caller
from rollserve.proto import rollserve_pb2 as pb
from rollserve.proto.convert import (
    ERROR_CODE_KEY,
    METHODS,
    SERVICES,
    STATUS_CODES,
    from_message,
    read_message,
    read_rollout,
    read_scoring,
    to_message,
)

_HEALTH_NAMES = {"", *(service.full_name for service in SERVICES)}
_Health = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 1.0


def add_services(servicer: Any, server: Any) -> None:
    """Runs in Serve's proxy, which needs only each method's name and kind. It parses nothing."""
    own_handler = server.service_handler_factory

    def handler(service_method: str, stream: bool) -> Any:
        made = own_handler(service_method=service_method, stream=stream)
        return bounded_stream(made) if stream else made

    server.service_handler_factory = handler
    for service in SERVICES:
        handlers: dict[str, Any] = {
            method.name: (
                grpc.unary_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )(servicer)
            for method in service.methods
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers((generic,))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


@dataclass(frozen=True)
class _Encoded:
    """Serve asks no more of a reply than this."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


async def _encode(kind: type[Message], data: Json) -> _Encoded:
    pieces = await proto_pieces(kind, data)
    if (size := sum(map(len, pieces))) > limits.MULTIPART_BYTES:
        raise TooLargeError(
            f"the reply has {size // limits.MIB} MiB, and a gRPC message may have "
            f"{limits.MULTIPART_BYTES // limits.MIB}; stream it, lower n, or use REST"
        )
    return _Encoded(await offload(size // 1024, b"".join, pieces))


def _unary(kind: type[calls.Call[Any]]) -> Callable[[Any, bytes, Any], Awaitable[Message]]:
    described = METHODS[kind.__name__]
    asked, reply = GetMessageClass(described.input_type), GetMessageClass(described.output_type)

    async def method(self: "GrpcMethods", request: bytes, grpc_context: Any) -> Message:
        try:
            caller = self._authorize(grpc_context, kind.role)
            call = parse(kind, from_message(read_message(asked, request)))
            return to_message(reply, (await self.service.answer(call, caller)).wire())
        except Exception as error:
            _fail(grpc_context, error)
            return reply()

    return method


def _fail(context: Any, error: Exception) -> None:
    known = for_caller(error)
    context.set_code(STATUS_CODES[known.status])
    context.set_details(str(known))
    draining = [(DRAINING_HEADER, "1")] * isinstance(known, QueueDrainingError)
    context.set_trailing_metadata([(ERROR_CODE_KEY, known.code), *draining])


def _event_data(event: rollout.Event) -> Json:
    if isinstance(event, GroupProgress):
        return {"group": group_data(event)}
    if isinstance(event, RolloutStart):
        return {"start": event.wire()}
    return {"metadata": event.metadata} if isinstance(event, rollout.Switched) else {}


class GrpcMethods:
    service: Service

    async def Rollout(self, request: bytes, grpc_context: Any) -> _Encoded:
        try:
            opened = await self._open("Rollout", request, grpc_context)
            return await _encode(pb.RolloutResult, result_data(*await opened.result()))
        except Exception as error:
            _fail(grpc_context, error)
            return _Encoded(b"")

    async def StreamRollout(self, request: bytes, grpc_context: Any) -> AsyncGenerator[_Encoded]:
        try:
            opened = await self._open("StreamRollout", request, grpc_context)
            async with aclosing(opened.events()) as events:
                async for event in events:
                    yield await _encode(pb.RolloutEvent, _event_data(event))
        except Exception as error:
            _fail(grpc_context, error)
            yield _Encoded(b"")

    async def Score(self, request: bytes, grpc_context: Any) -> _Encoded:
        try:
            opened = await self._open("Score", request, grpc_context)
            return await _encode(pb.ScoreResult, scores_data(*await opened.result()))
        except Exception as error:
            _fail(grpc_context, error)
            return _Encoded(b"")

    async def Check(self, request: Any, grpc_context: Any) -> Any:
        if request.service not in _HEALTH_NAMES:
            _fail(grpc_context, NotFoundError("there is no such service"))
        return _Health(status=self._health(request.service))

    async def Watch(self, request: Any) -> AsyncGenerator[Any]:
        sent = None
        while True:
            if (status := self._health(request.service)) != sent:
                yield _Health(status=(sent := status))
            await asyncio.sleep(_WATCH_SECONDS)

    def _health(self, name: str) -> Any:
        if name not in _HEALTH_NAMES:
            return _Health.SERVICE_UNKNOWN
        return _Health.SERVING if self.service.ingress.ready else _Health.NOT_SERVING

    async def _open(self, method: str, body: bytes, context: Any) -> rollout.Rollout:
        caller, received_at = self._authorize(context), time.monotonic()
        if len(body) > limits.REQUEST_BYTES:
            raise TooLargeError(f"the request is over {limits.REQUEST_BYTES // limits.MIB} MiB")
        if method == "Score":
            scoring = await parse_body(ScoreRequest, read_scoring, body)
            request = await offload(len(body), scoring.as_rollout, RolloutRequest)
        else:
            request = await parse_body(RolloutRequest, read_rollout, body)
        return rollout.Rollout(self.service.ingress, request, caller, received_at)

    def _authorize(self, context: Any, role: Role = "sampler") -> Caller:
        key = dict(context.invocation_metadata()).get("authorization")
        working_for.set((caller := self.service.auth.check(key, role)).name)
        return caller


for _name, _kind in calls.BY_NAME.items():
    setattr(GrpcMethods, _name, _unary(_kind))
