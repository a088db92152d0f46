"""The SDK over gRPC."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, cast

import grpc
from google.protobuf.message_factory import GetMessageClass

from rollserve.client.endpoint import Endpoint
from rollserve.client.transport import CALL_SECONDS, SILENCE_SECONDS
from rollserve.core.calls import Call, R
from rollserve.core.results import RolloutEvent
from rollserve.errors import (
    DRAINING_HEADER,
    QueueDrainingError,
    TooLargeError,
    UnavailableError,
    from_wire,
)
from rollserve.proto.convert import ERROR_CODE_KEY, METHODS, from_message, to_message

_RECONNECT_MILLISECONDS = 2000


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def stream(self, request: dict[str, Any]) -> AsyncGenerator[RolloutEvent]:
        call = self._start("StreamRollout", request, None, admin=False)
        try:
            while True:
                with self._reaching():
                    async with asyncio.timeout(SILENCE_SECONDS):
                        message = await call.read()
                if message is grpc.aio.EOF:
                    return
                yield RolloutEvent.model_validate(from_message(message))
        finally:
            call.cancel()

    async def call(self, call: Call[R]) -> R:
        name, fields = type(call).__name__, call.model_dump(exclude_none=True, by_alias=True)
        with self._reaching():
            reply = await self._start(name, fields, CALL_SECONDS, call.wants_admin_key)
        return cast(R, call.reply(**from_message(reply)))

    async def close(self) -> None:
        await self._channel.close()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        """Made on first use, since a channel belongs to the event loop that it is made in."""
        endpoint = self._endpoint
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.max_reconnect_backoff_ms", _RECONNECT_MILLISECONDS),
            ("grpc.enable_http_proxy", int(not endpoint.local)),
        ]
        if endpoint.scheme == "grpcs":
            return grpc.aio.secure_channel(
                endpoint.address, grpc.ssl_channel_credentials(), options
            )
        return grpc.aio.insecure_channel(endpoint.address, options)

    def _start(self, name: str, request: dict[str, Any], seconds: float | None, admin: bool) -> Any:
        method = METHODS[name]
        kind: Any = (
            self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        )
        stub = kind(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )
        message = to_message(GetMessageClass(method.input_type), request)
        metadata = tuple(self._endpoint.headers(admin).items())
        return stub(message, metadata=metadata, timeout=seconds)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        url = self._endpoint.url
        try:
            yield
        except TimeoutError as error:
            raise UnavailableError(f"{url} went silent") from error
        except grpc.aio.AioRpcError as error:
            details = error.details() or error.code().name
            trailers = dict(list(error.trailing_metadata() or []))
            if DRAINING_HEADER in trailers:
                raise QueueDrainingError(details) from None
            if code := trailers.get(ERROR_CODE_KEY):
                raise from_wire(details, str(code)) from None
            # Without our code, it comes from gRPC itself or from Serve's proxy.
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise TooLargeError(details) from None
            raise UnavailableError(f"cannot reach {url}: {details}") from error
