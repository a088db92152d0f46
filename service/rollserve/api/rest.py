"""The REST routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Header, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException

from rollserve.api import metrics
from rollserve.api.http import EventStream, GuardedRoute, error_reply, reply, service_of
from rollserve.api.service import Service
from rollserve.core import limits
from rollserve.core.policies import (
    PolicyInfo,
    PolicyList,
    Published,
    Push,
    Upload,
    UploadRequest,
    check_name,
)
from rollserve.core.requests import RolloutRequest
from rollserve.core.results import Aborted, ErrorReply, RolloutResult
from rollserve.core.schema import parse, parse_json
from rollserve.core.status import Status
from rollserve.errors import BadRequestError, RollserveError, UnavailableError, quote


async def _service(request: Request) -> Service:
    return service_of(request)


_Service = Annotated[Service, Depends(_service)]

_BINARY = {"type": "string", "format": "binary"}
_PUSH_FIELDS = {
    "config": {"type": "string", "description": "PEFT's adapter_config.json."},
    "weights": {**_BINARY, "description": "A safetensors file."},
    "metadata": {"type": "string", "description": "A JSON object."},
    "expected_version": {"type": "integer"},
}


def _body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


class _Anything(PathConvertor):
    """Lets a name with a slash or a newline reach the check that refuses it."""

    regex = "(?s:.*)"


register_url_convertor("anything", _Anything())

_open = APIRouter()
_guarded = APIRouter(
    route_class=GuardedRoute,
    dependencies=[Depends(HTTPBearer(auto_error=False))],  # Only tells /docs about the key.
    responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
)


@_guarded.post("/v1/rollouts", response_model=RolloutResult)
async def rollout(request: RolloutRequest, service: _Service) -> Response:
    """Draws `n` samples for each prompt. With `stream`, sends each group as it finishes."""
    if not request.stream:
        return reply(await service.rollouts.run(request))
    events = service.rollouts.stream(request)
    return EventStream(await anext(events), events)


@_guarded.delete("/v1/rollouts/{request_id}", response_model=Aborted)
async def abort(request_id: str, service: _Service) -> Response:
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
    service: _Service,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    """Publishes an adapter as the policy's next version."""
    given: dict[str, Any] = {"policy": check_name(name), "idempotency_key": idempotency_key}
    most = len(_PUSH_FIELDS)
    async with request.form(
        max_files=most, max_fields=most, max_part_size=limits.CONFIG_BYTES
    ) as form:
        fields = await _read_form(form)
    weights = fields.pop("weights")
    given |= {field: parse_json(text, field) for field, text in fields.items()}
    return reply(await service.registry.push(parse(Push, given), [weights]))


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
async def begin_upload(request: UploadRequest, service: _Service) -> Response:
    """Begins a push whose weights follow in parts."""
    return reply(await service.registry.begin_upload(request))


@_guarded.put(
    "/admin/uploads/{upload_id}/parts/{index}",
    status_code=204,
    openapi_extra=_body("application/octet-stream", _BINARY),
)
async def put_part(upload_id: str, index: int, request: Request, service: _Service) -> None:
    """Takes one part. They count from 0, and may come in any order or twice."""
    await service.registry.put_part(upload_id, index, await request.body())


@_guarded.post("/admin/uploads/{upload_id}/commit", response_model=Published)
async def commit_upload(upload_id: str, service: _Service) -> Response:
    """Checks and publishes the uploaded adapter."""
    return reply(await service.registry.commit_upload(upload_id))


@_guarded.delete("/admin/uploads/{upload_id}", status_code=204)
async def cancel_upload(upload_id: str, service: _Service) -> None:
    await service.registry.cancel_upload(upload_id)


@_guarded.get("/admin/policies", response_model=PolicyList)
async def list_policies(service: _Service) -> Response:
    return reply(await service.registry.policies())


@_guarded.get("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def get_policy(name: str, service: _Service) -> Response:
    return reply(await service.registry.policy(name))


@_guarded.delete("/admin/policies/{name:anything}", response_model=PolicyInfo)
async def delete_policy(name: str, service: _Service) -> Response:
    """Removes a policy. Running rollouts finish, and a later push continues its numbering."""
    return reply(await service.registry.delete_policy(name))


@_guarded.get("/admin/status", response_model=Status)
async def get_status(service: _Service) -> Response:
    return reply(await service.registry.status())


@_open.get("/healthz")
async def healthz() -> dict[str, str]:
    """The ingress is alive."""
    return {"status": "ok"}


@_open.get("/readyz", responses={503: {"model": ErrorReply}})
async def readyz(service: _Service) -> dict[str, str]:
    """A rollout can start now."""
    if not service.rollouts.ready:
        raise UnavailableError("no replica is ready")
    return {"status": "ok"}


@_open.get("/metrics", response_class=Response)
async def get_metrics(service: _Service) -> Response:
    """The whole fleet's metrics, for Prometheus."""
    return Response(metrics.render(await service.registry.status()), media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="rollserve", version="1", redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_guarded)
    app.include_router(_open)
    for kind in (HTTPException, RollserveError):
        app.add_exception_handler(kind, lambda _, error: error_reply(error))
    return app
