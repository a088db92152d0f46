"""The REST routes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Header, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from rollserve.api import anthropic, metrics
from rollserve.api.encoding import group_data, json_chunks, result_data, scores_data
from rollserve.api.http import (
    HEARTBEAT,
    Call,
    error_reply,
    event_stream,
    guarded_router,
    lazy_reply,
    reply,
    stream_reply,
)
from rollserve.api.openai import responses
from rollserve.api.openai import routes as openai_routes
from rollserve.api.service import Service
from rollserve.core import holds, limits
from rollserve.core.caller import API
from rollserve.core.pacing import offload
from rollserve.core.policies import (
    PolicyInfo,
    PolicyList,
    Published,
    Push,
    Rollback,
    Upload,
    UploadList,
    UploadRequest,
    VersionDetail,
    check_name,
)
from rollserve.core.requests import RolloutRequest, ScoreRequest
from rollserve.core.results import (
    Aborted,
    ErrorInfo,
    ErrorReply,
    RolloutResult,
    RolloutStart,
    ScoreResult,
)
from rollserve.core.schema import parse, parse_json
from rollserve.core.status import RolloutList, Status
from rollserve.errors import BadRequestError, RollserveError, UnavailableError, quote
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.rollout import Rollout, Switched
from rollserve.logs import for_caller
from rollserve.weights.parts import Verifier

_BYTES = "application/octet-stream"
_BINARY = {"type": "string", "format": "binary"}
_PUSH_FIELDS = {
    "config": {"type": "string", "description": 'PEFT\'s config, or {"full_weights": true}.'},
    "weights": {**_BINARY, "description": "A safetensors file."},
    "metadata": {"type": "string", "description": "A JSON object."},
    "expected_version": {"type": "integer"},
}


def _body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


_open = APIRouter()
_guarded = guarded_router()


@_guarded.post("/v1/rollouts", response_model=RolloutResult)
async def rollout(request: RolloutRequest, call: Call) -> Response:
    """Generates `n` samples for each prompt. With `stream`, sends each group as it finishes."""
    if not request.stream:
        return await lazy_reply(result_data(*await call.rollout(request).result()))
    return await event_stream(_events(call.rollout(request)), _error_event)


async def _events(rollout: Rollout) -> AsyncGenerator[bytes]:
    """They end with `done` or `error`, so a stream that was cut shows."""
    async with aclosing(rollout.events()) as events:
        async for event in events:
            if isinstance(event, GroupProgress):
                async for chunk in json_chunks(group_data(event), b"event: group\ndata: ", b"\n\n"):
                    yield chunk
            elif isinstance(event, RolloutStart):
                yield _event(b"start", event.wire())
            elif isinstance(event, Switched):
                yield _event(b"metadata", event.metadata)
            else:
                yield HEARTBEAT
    yield _event(b"done", {})


def _error_event(error: Exception) -> bytes:
    return _event(b"error", ErrorReply(error=ErrorInfo.of(for_caller(error))))


def _event(name: bytes, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, to_json(data))


@_guarded.post("/v1/scores", response_model=ScoreResult)
async def score(request: ScoreRequest, call: Call) -> Response:
    """Gives each token's logprob in whole sequences, and generates nothing."""
    asked = await offload(len(await call.body()), request.as_rollout, RolloutRequest)
    return await lazy_reply(scores_data(*await call.rollout(asked).result()))


@_guarded.get("/admin/rollouts", response_model=RolloutList)
async def list_rollouts(call: Call) -> Response:
    """The rollouts that are running or waiting in the whole fleet, oldest first."""
    return reply(await call.registry.list_rollouts())


@_guarded.delete("/v1/rollouts/{request_id:anything}", response_model=Aborted)
async def abort(request_id: str, call: Call) -> Response:
    """Aborts a running rollout. Its caller gets the partial samples."""
    return reply(await call.service.ingress.abort(request_id, call.caller))


@_guarded.post(
    "/admin/policies/{name:anything}/versions",
    response_model=Published,
    openapi_extra=_body(
        "multipart/form-data",
        {"type": "object", "properties": _PUSH_FIELDS, "required": ["config", "weights"]},
    ),
)
async def push(
    name: str,
    call: Call,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    """Publishes weights as the policy's next version."""
    given: dict[str, Any] = {"policy": check_name(name), "idempotency_key": idempotency_key}
    most = len(_PUSH_FIELDS)
    async with call.form(
        max_files=most, max_fields=most, max_part_size=limits.CONFIG_BYTES
    ) as form:
        fields = await _read_form(form)
    weights = fields.pop("weights")
    given |= {field: parse_json(text, field) for field, text in fields.items()}
    return reply(await call.registry.push(parse(Push, given), weights))


async def _read_form(form: FormData) -> dict[str, bytes]:
    fields = {}
    for field, value in form.multi_items():
        if field not in _PUSH_FIELDS or field in fields:
            raise BadRequestError(f"the form field {quote(field)} is unknown or repeated")
        if field == "weights" and isinstance(value, str):
            raise BadRequestError("send weights as a file, with a filename")
        fields[field] = value.encode() if isinstance(value, str) else await value.read()
    for field in {"config", "weights"} - fields.keys():
        raise BadRequestError(f"the multipart form field {field} is missing")
    return fields


@_guarded.post("/admin/uploads", response_model=Upload)
async def begin_upload(request: UploadRequest, call: Call) -> Response:
    """Begins a push whose weights follow in parts."""
    return reply(await call.registry.begin_upload(request))


@_guarded.get("/admin/uploads", response_model=UploadList)
async def list_uploads(call: Call) -> Response:
    """The pushes that have begun and not ended."""
    return reply(await call.registry.list_uploads())


@_guarded.put(
    "/admin/uploads/{upload_id}/parts/{index}",
    status_code=204,
    openapi_extra=_body(_BYTES, _BINARY),
)
async def put_part(upload_id: str, index: int, call: Call) -> None:
    """Takes one part. They count from 0, and may come in any order or twice."""
    await call.registry.put_part(upload_id, index, await call.body())


@_guarded.post("/admin/uploads/{upload_id}/commit", response_model=Published)
async def commit_upload(upload_id: str, call: Call) -> Response:
    """Checks and publishes the uploaded weights."""
    return reply(await call.registry.commit_upload(upload_id))


@_guarded.delete("/admin/uploads/{upload_id}", status_code=204)
async def cancel_upload(upload_id: str, call: Call) -> None:
    await call.registry.cancel_upload(upload_id)


@_guarded.post("/admin/policies/{name:anything}/rollback", response_model=Published)
async def rollback(name: str, request: Rollback, call: Call) -> Response:
    """Publishes an earlier version's weights as the policy's next version."""
    return reply(await call.registry.rollback(name, request))


@_guarded.get("/admin/policies", response_model=PolicyList)
async def list_policies(call: Call) -> Response:
    return reply(await call.registry.list_policies())


@_guarded.get("/admin/policies/{name:anything}/versions/{version}/weights", response_class=Response)
async def get_weights(name: str, version: int, call: Call, part: int | None = None) -> Response:
    """A version's safetensors file, or one part of it."""
    if part is not None:
        return Response(await call.registry.read_part(name, version, part), media_type=_BYTES)
    found = await call.registry.version(name, version)
    whole = await stream_reply(_checked_parts(call, name, found), _BYTES)
    whole.headers["Content-Length"] = str(found.size)
    return whole


async def _checked_parts(call: Call, name: str, found: VersionDetail) -> AsyncGenerator[bytes]:
    """A corrupt file is cut short."""
    verifier = Verifier(found.digest)
    for index in range(found.parts):
        data = await call.registry.read_part(name, found.version, index)
        await asyncio.to_thread(verifier.update, data)
        if index + 1 == found.parts and not verifier.matches:
            raise RollserveError(f"the weights of {name}@{found.version} are corrupt")
        yield data


@_guarded.get("/admin/policies/{name:anything}/versions/{version}", response_model=VersionDetail)
async def get_version(name: str, version: int, call: Call) -> Response:
    return reply(await call.registry.version(name, version))


@_guarded.get("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def get_policy(name: str, call: Call) -> Response:
    return reply(await call.registry.policy(name))


@_guarded.delete("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def delete_policy(name: str, call: Call) -> Response:
    """Removes a policy. Running rollouts finish, and a later push continues its numbering."""
    return reply(await call.registry.delete_policy(name))


@_guarded.post("/admin/pause", response_model=holds.Pause)
async def pause(call: Call, request: holds.PauseRequest | None = None) -> Response:
    """Holds new rollouts in the whole fleet. Waits up to 50 s for running ones to come to rest."""
    return reply(await call.registry.pause(request or holds.PauseRequest()))


@_guarded.post("/admin/resume", response_model=holds.Pause)
async def resume(call: Call) -> Response:
    return reply(await call.registry.pause(None))


@_guarded.post("/admin/pins", response_model=holds.Pin)
async def pin(request: holds.PinRequest, call: Call) -> Response:
    """Keeps retention off a version for a time."""
    return reply(await call.registry.pin(request))


@_guarded.get("/admin/pins", response_model=holds.PinList)
async def list_pins(call: Call) -> Response:
    return reply(await call.registry.list_pins())


@_guarded.delete("/admin/pins/{pin_id}", response_model=holds.Pin)
async def unpin(pin_id: str, call: Call) -> Response:
    return reply(await call.registry.unpin(pin_id))


@_guarded.post("/admin/reservations", response_model=holds.Reservation)
async def reserve(request: holds.ReservationRequest, call: Call) -> Response:
    """Keeps replicas up for a time, with or without load. Reservations add up."""
    return reply(await call.registry.reserve(request))


@_guarded.get("/admin/reservations", response_model=holds.ReservationList)
async def list_reservations(call: Call) -> Response:
    return reply(await call.registry.list_reservations())


@_guarded.delete("/admin/reservations/{reservation_id}", response_model=holds.Reservation)
async def unreserve(reservation_id: str, call: Call) -> Response:
    return reply(await call.registry.unreserve(reservation_id))


@_guarded.get("/admin/status", response_model=Status)
async def get_status(call: Call) -> Response:
    return reply(await call.registry.status())


@_open.get("/healthz")
async def healthz() -> dict[str, str]:
    """The ingress is alive."""
    return {"status": "ok"}


@_open.get("/health", include_in_schema=False)  # vLLM's name for it
@_open.get("/readyz", responses={503: {"model": ErrorReply}})
async def readyz(request: Request) -> dict[str, str]:
    """A rollout can start now, or would wake a fleet that has scaled to zero."""
    if not request.app.state.service.ingress.ready:
        raise UnavailableError("no replica is ready")
    return {"status": "ok"}


@_open.get("/metrics", response_class=Response)
async def get_metrics(request: Request) -> Response:
    """The whole fleet's metrics. They name policies and keys only to the API key and to admins."""
    service, key, names = request.app.state.service, request.headers.get("authorization"), False
    if key or not service.settings.auth:
        caller = service.auth.check(key, admin=False)
        names = caller is API or caller.role == "admin"
    text = metrics.render(*await service.metrics(), names=names)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="rollserve", version="1", redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_guarded)
    for dialect in (openai_routes, responses, anthropic):
        app.include_router(dialect.router)
    app.include_router(_open)
    for kind in (HTTPException, RollserveError):
        app.add_exception_handler(kind, lambda _, error: error_reply(error))
    return app
