"""The REST routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Header, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from rollserve.api import metrics
from rollserve.api.http import HEARTBEAT, EventStream, ServiceOf, error_reply, guarded_router, reply
from rollserve.api.openai import routes as openai_routes
from rollserve.api.service import Service
from rollserve.core import holds, limits
from rollserve.core.policies import (
    PolicyInfo,
    PolicyList,
    Published,
    Push,
    Rollback,
    Upload,
    UploadRequest,
    check_name,
)
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import Aborted, ErrorInfo, ErrorReply, RolloutResult
from rollserve.core.schema import Output, parse, parse_json
from rollserve.core.status import Status
from rollserve.errors import BadRequestError, RollserveError, UnavailableError, quote
from rollserve.logs import for_caller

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
async def rollout(request: RolloutRequest, service: ServiceOf) -> Response:
    """Draws `n` samples for each prompt. With `stream`, sends each group as it finishes."""
    if not request.stream:
        return reply(await service.rollouts.run(request))
    return await EventStream.open(_events(service, request), _error_event)


async def _events(service: Service, request: RolloutRequest) -> AsyncGenerator[str]:
    """They end with `done` or `error`, so a stream that was cut shows."""
    async with aclosing(service.rollouts.stream(request)) as events:
        async for event in events:
            yield next((_event(name, data) for name, data in event if data), HEARTBEAT)
    yield _event("done", {})


def _error_event(error: Exception) -> str:
    return _event("error", ErrorReply(error=ErrorInfo.of(for_caller(error))))


def _event(name: str, data: object) -> str:
    return (
        f"event: {name}\ndata: {to_json(data, exclude_none=isinstance(data, Output)).decode()}\n\n"
    )


@_guarded.delete("/v1/rollouts/{request_id}", response_model=Aborted)
async def abort(request_id: str, service: ServiceOf) -> Response:
    """Aborts a running rollout. Its caller gets the partial samples."""
    return reply(await service.rollouts.abort(request_id))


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
    request: Request,
    service: ServiceOf,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    """Publishes weights as the policy's next version."""
    given: dict[str, Any] = {"policy": check_name(name), "idempotency_key": idempotency_key}
    most = len(_PUSH_FIELDS)
    async with request.form(
        max_files=most, max_fields=most, max_part_size=limits.CONFIG_BYTES
    ) as form:
        fields = await _read_form(form)
    weights = fields.pop("weights")
    given |= {field: parse_json(text, field) for field, text in fields.items()}
    return reply(await service.registry.push(parse(Push, given), weights))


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
async def begin_upload(request: UploadRequest, service: ServiceOf) -> Response:
    """Begins a push whose weights follow in parts."""
    return reply(await service.registry.begin_upload(request))


@_guarded.put(
    "/admin/uploads/{upload_id}/parts/{index}",
    status_code=204,
    openapi_extra=_body("application/octet-stream", _BINARY),
)
async def put_part(upload_id: str, index: int, request: Request, service: ServiceOf) -> None:
    """Takes one part. They count from 0, and may come in any order or twice."""
    await service.registry.put_part(upload_id, index, await request.body())


@_guarded.post("/admin/uploads/{upload_id}/commit", response_model=Published)
async def commit_upload(upload_id: str, service: ServiceOf) -> Response:
    """Checks and publishes the uploaded weights."""
    return reply(await service.registry.commit_upload(upload_id))


@_guarded.delete("/admin/uploads/{upload_id}", status_code=204)
async def cancel_upload(upload_id: str, service: ServiceOf) -> None:
    await service.registry.cancel_upload(upload_id)


@_guarded.post("/admin/policies/{name:anything}/rollback", response_model=Published)
async def rollback(name: str, request: Rollback, service: ServiceOf) -> Response:
    """Publishes an earlier version's weights as the policy's next version."""
    return reply(await service.registry.rollback(name, request))


@_guarded.get("/admin/policies", response_model=PolicyList)
async def list_policies(service: ServiceOf) -> Response:
    return reply(await service.registry.list_policies())


@_guarded.get("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def get_policy(name: str, service: ServiceOf) -> Response:
    return reply(await service.registry.policy(name))


@_guarded.delete("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def delete_policy(name: str, service: ServiceOf) -> Response:
    """Removes a policy. Running rollouts finish, and a later push continues its numbering."""
    return reply(await service.registry.delete_policy(name))


@_guarded.post("/admin/pause", response_model=holds.Pause)
async def pause(service: ServiceOf, request: holds.PauseRequest | None = None) -> Response:
    """Holds new rollouts in the whole fleet. Waits up to 50 s for running ones to come to rest."""
    return reply(await service.registry.pause(request or holds.PauseRequest()))


@_guarded.post("/admin/resume", response_model=holds.Pause)
async def resume(service: ServiceOf) -> Response:
    return reply(await service.registry.pause(None))


@_guarded.post("/admin/pins", response_model=holds.Pin)
async def pin(request: holds.PinRequest, service: ServiceOf) -> Response:
    """Keeps retention off a version for a time."""
    return reply(await service.registry.pin(request))


@_guarded.get("/admin/pins", response_model=holds.PinList)
async def list_pins(service: ServiceOf) -> Response:
    return reply(await service.registry.list_pins())


@_guarded.delete("/admin/pins/{pin_id}", response_model=holds.Pin)
async def unpin(pin_id: str, service: ServiceOf) -> Response:
    return reply(await service.registry.unpin(pin_id))


@_guarded.post("/admin/reservations", response_model=holds.Reservation)
async def reserve(request: holds.ReservationRequest, service: ServiceOf) -> Response:
    """Keeps replicas up for a time, with or without load. Reservations add up."""
    return reply(await service.registry.reserve(request))


@_guarded.get("/admin/reservations", response_model=holds.ReservationList)
async def list_reservations(service: ServiceOf) -> Response:
    return reply(await service.registry.list_reservations())


@_guarded.delete("/admin/reservations/{reservation_id}", response_model=holds.Reservation)
async def unreserve(reservation_id: str, service: ServiceOf) -> Response:
    return reply(await service.registry.unreserve(reservation_id))


@_guarded.get("/admin/status", response_model=Status)
async def get_status(service: ServiceOf) -> Response:
    return reply(await service.registry.status())


@_open.get("/healthz")
async def healthz() -> dict[str, str]:
    """The ingress is alive."""
    return {"status": "ok"}


@_open.get("/health", include_in_schema=False)  # vLLM's name for it
@_open.get("/readyz", responses={503: {"model": ErrorReply}})
async def readyz(service: ServiceOf) -> dict[str, str]:
    """A rollout can start now, or would wake a fleet that has scaled to zero."""
    if not service.rollouts.ready:
        raise UnavailableError("no replica is ready")
    return {"status": "ok"}


@_open.get("/metrics", response_class=Response)
async def get_metrics(service: ServiceOf) -> Response:
    """The whole fleet's metrics, for Prometheus."""
    return Response(
        metrics.render(*await service.registry.metrics()), media_type=CONTENT_TYPE_LATEST
    )


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="rollserve", version="1", redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_guarded)
    app.include_router(openai_routes.router)
    app.include_router(_open)
    for kind in (HTTPException, RollserveError):
        app.add_exception_handler(kind, lambda _, error: error_reply(error))
    return app
