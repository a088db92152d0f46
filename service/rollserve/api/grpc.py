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
from rollserve.core import holds, limits
from rollserve.core.caller import Caller
from rollserve.core.pacing import offload
from rollserve.core.policies import Push, Rollback, UploadRequest, WeightsPart
from rollserve.core.requests import RolloutRequest, ScoreRequest
from rollserve.core.results import RolloutStart
from rollserve.core.schema import Output, parse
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
    is_admin,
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


def _unary(
    handle: Callable[[Any, Any, Caller], Awaitable[Output | None]],
) -> Callable[[Any, bytes, Any], Awaitable[Message]]:
    described = METHODS[handle.__name__]
    asked, reply = GetMessageClass(described.input_type), GetMessageClass(described.output_type)

    async def method(self: "GrpcMethods", request: bytes, grpc_context: Any) -> Message:
        try:
            caller = self._authorize(handle.__name__, grpc_context)
            output = await handle(self, read_message(asked, request), caller)
            return to_message(reply, output.wire() if output else {})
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

    @_unary
    async def Abort(self, request: pb.RolloutId, caller: Caller) -> Output:
        return await self.service.ingress.abort(request.request_id, caller)

    @_unary
    async def ListRollouts(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).list_rollouts()

    @_unary
    async def ListUploads(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).list_uploads()

    @_unary
    async def Push(self, request: pb.PushRequest, caller: Caller) -> Output:
        given = from_message(request)
        weights = given.pop("weights")
        return await self.service.registry(caller).push(parse(Push, given), weights)

    @_unary
    async def BeginUpload(self, request: pb.UploadRequest, caller: Caller) -> Output:
        return await self.service.registry(caller).begin_upload(
            parse(UploadRequest, from_message(request))
        )

    @_unary
    async def PutPart(self, request: pb.Part, caller: Caller) -> None:
        await self.service.registry(caller).put_part(request.upload_id, request.index, request.data)

    @_unary
    async def CommitUpload(self, request: pb.UploadId, caller: Caller) -> Output:
        return await self.service.registry(caller).commit_upload(request.upload_id)

    @_unary
    async def CancelUpload(self, request: pb.UploadId, caller: Caller) -> None:
        await self.service.registry(caller).cancel_upload(request.upload_id)

    @_unary
    async def ListPolicies(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).list_policies()

    @_unary
    async def GetPolicy(self, request: pb.PolicyName, caller: Caller) -> Output:
        return await self.service.registry(caller).policy(request.name)

    @_unary
    async def GetVersion(self, request: pb.VersionName, caller: Caller) -> Output:
        return await self.service.registry(caller).version(request.name, request.version)

    @_unary
    async def GetWeights(self, request: pb.WeightsRequest, caller: Caller) -> Output:
        registry = self.service.registry(caller)
        return WeightsPart(
            data=await registry.read_part(request.name, request.version, request.part)
        )

    @_unary
    async def DeletePolicy(self, request: pb.PolicyName, caller: Caller) -> Output:
        return await self.service.registry(caller).delete_policy(request.name)

    @_unary
    async def Rollback(self, request: pb.RollbackRequest, caller: Caller) -> Output:
        given = from_message(request)
        return await self.service.registry(caller).rollback(
            given.pop("name"), parse(Rollback, given)
        )

    @_unary
    async def PauseFleet(self, request: pb.PauseRequest, caller: Caller) -> Output:
        return await self.service.registry(caller).pause(
            parse(holds.PauseRequest, from_message(request))
        )

    @_unary
    async def ResumeFleet(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).pause(None)

    @_unary
    async def AddPin(self, request: pb.PinRequest, caller: Caller) -> Output:
        return await self.service.registry(caller).pin(
            parse(holds.PinRequest, from_message(request))
        )

    @_unary
    async def ListPins(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).list_pins()

    @_unary
    async def DeletePin(self, request: pb.PinId, caller: Caller) -> Output:
        return await self.service.registry(caller).unpin(request.pin_id)

    @_unary
    async def AddReservation(self, request: pb.ReservationRequest, caller: Caller) -> Output:
        asked = parse(holds.ReservationRequest, from_message(request))
        return await self.service.registry(caller).reserve(asked)

    @_unary
    async def ListReservations(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).list_reservations()

    @_unary
    async def DeleteReservation(self, request: pb.ReservationId, caller: Caller) -> Output:
        return await self.service.registry(caller).unreserve(request.reservation_id)

    @_unary
    async def GetStatus(self, request: pb.Empty, caller: Caller) -> Output:
        return await self.service.registry(caller).status()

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
        caller, received_at = self._authorize(method, context), time.monotonic()
        if len(body) > limits.REQUEST_BYTES:
            raise TooLargeError(f"the request is over {limits.REQUEST_BYTES // limits.MIB} MiB")
        if method == "Score":
            scoring = await parse_body(ScoreRequest, read_scoring, body)
            request = await offload(len(body), scoring.as_rollout, RolloutRequest)
        else:
            request = await parse_body(RolloutRequest, read_rollout, body)
        return rollout.Rollout(self.service.ingress, request, caller, received_at)

    def _authorize(self, method: str, context: Any) -> Caller:
        authorization = dict(context.invocation_metadata()).get("authorization")
        return self.service.auth.check(authorization, is_admin(method))
