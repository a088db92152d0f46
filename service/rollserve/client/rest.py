"""The SDK over REST."""

import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any, cast

import httpx
from pydantic import ValidationError
from pydantic_core import to_json

from rollserve.client.endpoint import Endpoint
from rollserve.client.transport import CALL_SECONDS, CONNECT_SECONDS, SILENCE_SECONDS
from rollserve.core.calls import Call, GetWeights, PutPart, R
from rollserve.core.results import ErrorReply, Group, RolloutEvent, RolloutStart
from rollserve.errors import (
    DRAINING_HEADER,
    QueueDrainingError,
    RollserveError,
    UnavailableError,
    from_wire,
    quote,
)


class RestTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = httpx.AsyncClient(
            base_url=endpoint.url,
            timeout=httpx.Timeout(CALL_SECONDS, connect=CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
            trust_env=not endpoint.local,
            # Reading the certificates takes 30 ms. Plain HTTP gets a context that trusts none.
            verify=endpoint.scheme != "http" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )

    async def stream(self, request: dict[str, Any]) -> AsyncGenerator[RolloutEvent]:
        with self._reaching():
            async with self._http.stream(
                "POST",
                "/v1/rollouts",
                content=to_json(request | {"stream": True}),
                headers=self._endpoint.headers() | {"content-type": "application/json"},
                timeout=httpx.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
            ) as response:
                await _raise_for_error(response)
                async for name, data in _read_events(response.aiter_bytes()):
                    if name == b"start":
                        yield RolloutEvent(start=RolloutStart.model_validate_json(data))
                    elif name == b"group":
                        yield RolloutEvent(group=Group.model_validate_json(data))
                    elif name == b"metadata":
                        yield RolloutEvent(metadata=json.loads(data))
                    elif name == b"error":
                        raise ErrorReply.model_validate_json(data).error.exception()

    async def call(self, call: Call[R]) -> R:
        fields = call.model_dump(exclude_none=True, by_alias=True)
        rest = {name: value for name, value in fields.items() if f"{{{name}}}" not in call.path}
        given: dict[str, Any] = {"params" if call.method == "GET" else "json": rest or None}
        with self._reaching():
            response = await self._http.request(
                call.method,
                call.path.format(**fields),
                headers=self._endpoint.headers(call.wants_admin_key),
                **{"content": call.data} if isinstance(call, PutPart) else given,
            )
        await _raise_for_error(response)
        try:
            if isinstance(call, GetWeights):
                return cast(R, call.reply(data=response.content))
            return cast(R, call.reply.model_validate_json(response.content or "{}"))
        except ValidationError:
            raise RollserveError(f"{self._endpoint.url} does not answer like rollserve") from None

    async def close(self) -> None:
        await self._http.aclose()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise UnavailableError(f"cannot reach {self._endpoint.url}: {reason}") from error


async def _raise_for_error(response: httpx.Response) -> None:
    if response.is_success:
        return
    try:
        error = ErrorReply.model_validate_json(await response.aread()).error
    except ValidationError:
        # Not our shape, so it comes from Serve's proxy or a load balancer.
        message = f"{response.url} answered {response.status_code}: {quote(response.text)}"
        raise from_wire(
            message, status=503 if response.is_server_error else response.status_code
        ) from None
    if DRAINING_HEADER in response.headers:
        raise QueueDrainingError(error.message)
    raise from_wire(error.message, error.code, response.status_code)


async def _read_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """Splits bytes, not text: httpx's lines also end at separators that JSON strings may hold."""
    pending: list[bytes] = []
    name = b""
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            field, _, value = b"".join([*pending, end]).partition(b":")
            pending.clear()
            if field == b"event":
                name = value.strip()
            elif field == b"data":
                yield name, value
        pending.append(rest)
