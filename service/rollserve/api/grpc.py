"""The gRPC methods, in the form that Ray Serve calls: by name, with a `grpc_context`.

Serve turns an exception into INTERNAL with a traceback, and passes a status on only together with
a message. So a failing method sets the status and then returns an empty message.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rollserve.api.service import Service
from rollserve.core import addresses, holds, limits
from rollserve.core.policies import Push, Rollback, UploadRequest
from rollserve.core.requests import RolloutRequest
from rollserve.core.schema import Output, parse
from rollserve.errors import BadRequestError, ForbiddenError, NotFoundError, TooLargeError
from rollserve.logs import for_caller
from rollserve.proto import rollserve_pb2 as pb
from rollserve.proto.convert import (
    ERROR_CODE_KEY,
    METHODS,
    SERVICES,
    STATUS_CODES,
    from_message,
    is_admin,
    to_message,
)

_HEALTH_NAMES = {"", *(service.full_name for service in SERVICES)}
_Health = health_pb2.HealthCheckResponse
_WATCH_SECONDS = 1.0


def add_services(servicer: Any, server: Any) -> None:
    """Runs in Serve's proxy, which needs only each method's name, kind and request type."""
    for service in SERVICES:
        handlers: dict[str, Any] = {
            method.name: (
                grpc.unary_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )(servicer, GetMessageClass(method.input_type).FromString)
            for method in service.methods
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers((generic,))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)


def _unary(
    handle: Callable[[Any, Any], Awaitable[Output | None]],
) -> Callable[[Any, Message, Any], Awaitable[Message]]:
    reply = GetMessageClass(METHODS[handle.__name__].output_type)

    async def method(self: "GrpcMethods", request: Message, grpc_context: Any) -> Message:
        try:
            self._authorize(handle.__name__, grpc_context)
            output = await handle(self, request)
            return to_message(reply, output.wire() if output else {})
        except Exception as error:
            _fail(grpc_context, error)
            return reply()

    return method


def _fail(context: Any, error: Exception) -> None:
    known = for_caller(error)
    context.set_code(STATUS_CODES[known.status])
    context.set_details(str(known))
    context.set_trailing_metadata([(ERROR_CODE_KEY, known.code)])


def _rollout_request(message: pb.RolloutRequest) -> RolloutRequest:
    if message.ByteSize() > limits.REQUEST_BYTES:
        raise TooLargeError(f"the request is over {limits.REQUEST_BYTES // limits.MIB} MiB")
    # Fields from a newer .proto would otherwise be ignored in silence.
    holders: list[Any] = [message, *message.prompts]
    for holder in holders:
        for part in (holder, holder.sampling, holder.sampling.structured_outputs):
            for unknown in UnknownFieldSet(part):
                raise BadRequestError(
                    f"{part.DESCRIPTOR.name} has no field number {unknown.field_number}"
                )
    return parse(RolloutRequest, from_message(message))


class GrpcMethods:
    service: Service

    @_unary
    async def Rollout(self, request: pb.RolloutRequest) -> Output:
        return await self.service.rollouts.run(_rollout_request(request))

    async def StreamRollout(
        self, request: pb.RolloutRequest, grpc_context: Any
    ) -> AsyncGenerator[pb.RolloutEvent]:
        try:
            self._authorize("StreamRollout", grpc_context)
            async with aclosing(self.service.rollouts.stream(_rollout_request(request))) as events:
                async for event in events:
                    yield to_message(pb.RolloutEvent, event.wire())
        except Exception as error:
            _fail(grpc_context, error)
            yield pb.RolloutEvent()

    @_unary
    async def Abort(self, request: pb.RolloutId) -> Output:
        return await self.service.rollouts.abort(request.request_id)

    @_unary
    async def Push(self, request: pb.PushRequest) -> Output:
        given = from_message(request)
        weights = given.pop("weights")
        return await self.service.registry.push(parse(Push, given), weights)

    @_unary
    async def BeginUpload(self, request: pb.UploadRequest) -> Output:
        return await self.service.registry.begin_upload(parse(UploadRequest, from_message(request)))

    @_unary
    async def PutPart(self, request: pb.Part) -> None:
        await self.service.registry.put_part(request.upload_id, request.index, request.data)

    @_unary
    async def CommitUpload(self, request: pb.UploadId) -> Output:
        return await self.service.registry.commit_upload(request.upload_id)

    @_unary
    async def CancelUpload(self, request: pb.UploadId) -> None:
        await self.service.registry.cancel_upload(request.upload_id)

    @_unary
    async def ListPolicies(self, request: pb.Empty) -> Output:
        return await self.service.registry.list_policies()

    @_unary
    async def GetPolicy(self, request: pb.PolicyName) -> Output:
        return await self.service.registry.policy(request.name)

    @_unary
    async def DeletePolicy(self, request: pb.PolicyName) -> Output:
        return await self.service.registry.delete_policy(request.name)

    @_unary
    async def Rollback(self, request: pb.RollbackRequest) -> Output:
        given = from_message(request)
        return await self.service.registry.rollback(given.pop("name"), parse(Rollback, given))

    @_unary
    async def PauseFleet(self, request: pb.PauseRequest) -> Output:
        return await self.service.registry.pause(parse(holds.PauseRequest, from_message(request)))

    @_unary
    async def ResumeFleet(self, request: pb.Empty) -> Output:
        return await self.service.registry.pause(None)

    @_unary
    async def AddPin(self, request: pb.PinRequest) -> Output:
        return await self.service.registry.pin(parse(holds.PinRequest, from_message(request)))

    @_unary
    async def ListPins(self, request: pb.Empty) -> Output:
        return await self.service.registry.list_pins()

    @_unary
    async def DeletePin(self, request: pb.PinId) -> Output:
        return await self.service.registry.unpin(request.pin_id)

    @_unary
    async def AddReservation(self, request: pb.ReservationRequest) -> Output:
        asked = parse(holds.ReservationRequest, from_message(request))
        return await self.service.registry.reserve(asked)

    @_unary
    async def ListReservations(self, request: pb.Empty) -> Output:
        return await self.service.registry.list_reservations()

    @_unary
    async def DeleteReservation(self, request: pb.ReservationId) -> Output:
        return await self.service.registry.unreserve(request.reservation_id)

    @_unary
    async def GetStatus(self, request: pb.Empty) -> Output:
        return await self.service.registry.status()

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
        return _Health.SERVING if self.service.rollouts.ready else _Health.NOT_SERVING

    def _authorize(self, method: str, context: Any) -> None:
        # Serve binds gRPC to every address, whatever the host setting says.
        peer = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
        if addresses.is_loopback(self.service.settings.host) and not addresses.is_loopback(peer):
            raise ForbiddenError("this service takes calls from its own machine only")
        authorization = dict(context.invocation_metadata()).get("authorization")
        self.service.gate.check(authorization, is_admin(method))
