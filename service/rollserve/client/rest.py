"""The SDK over REST."""

import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from pydantic import ValidationError
from pydantic_core import to_json

from rollserve.client.endpoint import Endpoint
from rollserve.client.transport import CALL_SECONDS, CONNECT_SECONDS, SILENCE_SECONDS
from rollserve.core.results import ErrorReply, Group, RolloutEvent, RolloutStart
from rollserve.errors import (
    DRAINING_HEADER,
    QueueDrainingError,
    RollserveError,
    UnavailableError,
    from_wire,
    quote,
)

_ROUTES = {
    "Abort": ("DELETE", "/v1/rollouts/{request_id}"),
    "ListRollouts": ("GET", "/admin/rollouts"),
    "ListUploads": ("GET", "/admin/uploads"),
    "Push": ("POST", "/admin/policies/{policy}/versions"),
    "BeginUpload": ("POST", "/admin/uploads"),
    "PutPart": ("PUT", "/admin/uploads/{upload_id}/parts/{index}"),
    "CommitUpload": ("POST", "/admin/uploads/{upload_id}/commit"),
    "CancelUpload": ("DELETE", "/admin/uploads/{upload_id}"),
    "ListPolicies": ("GET", "/admin/policies"),
    "GetPolicy": ("GET", "/admin/policies/{name}"),
    "GetVersion": ("GET", "/admin/policies/{name}/versions/{version}"),
    "GetWeights": ("GET", "/admin/policies/{name}/versions/{version}/weights?part={part}"),
    "DeletePolicy": ("DELETE", "/admin/policies/{name}"),
    "Rollback": ("POST", "/admin/policies/{name}/rollback"),
    "PauseFleet": ("POST", "/admin/pause"),
    "ResumeFleet": ("POST", "/admin/resume"),
    "AddPin": ("POST", "/admin/pins"),
    "ListPins": ("GET", "/admin/pins"),
    "DeletePin": ("DELETE", "/admin/pins/{pin_id}"),
    "AddReservation": ("POST", "/admin/reservations"),
    "ListReservations": ("GET", "/admin/reservations"),
    "DeleteReservation": ("DELETE", "/admin/reservations/{reservation_id}"),
    "GetStatus": ("GET", "/admin/status"),
}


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
                headers=self._endpoint.headers(admin=False) | {"content-type": "application/json"},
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

    async def call(self, name: str, request: dict[str, Any]) -> dict[str, Any]:
        method, path = _ROUTES[name]
        headers = self._endpoint.headers(path.startswith("/admin"), request)
        body: dict[str, Any] = {}
        if name == "Push":
            headers["idempotency-key"] = request["idempotency_key"]
            fields = request.keys() & {"config", "metadata", "expected_version"}
            body["data"] = {field: json.dumps(request[field]) for field in fields}
            body["files"] = {"weights": request["weights"]}
        elif name == "PutPart":
            body["content"] = request["data"]
        elif fields := {key for key in request if f"{{{key}}}" not in path}:
            body["json"] = {field: request[field] for field in fields}
        with self._reaching():
            response = await self._http.request(
                method, path.format(**request), headers=headers, **body
            )
        await _raise_for_error(response)
        if name == "GetWeights":
            return {"data": response.content}
        try:
            return dict(response.json()) if response.content else {}
        except ValueError:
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
