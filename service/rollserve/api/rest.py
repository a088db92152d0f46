"""The REST app, with the routes for rollouts, scores and health."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from rollserve.api import admin, anthropic, metrics
from rollserve.api.encoding import group_data, json_chunks, result_data, scores_data
from rollserve.api.http import (
    HEARTBEAT,
    Call,
    error_reply,
    event_stream,
    guarded_router,
    lazy_reply,
)
from rollserve.api.openai import responses
from rollserve.api.openai import routes as openai_routes
from rollserve.api.service import Service
from rollserve.core.caller import API
from rollserve.core.pacing import offload
from rollserve.core.requests import RolloutRequest, ScoreRequest
from rollserve.core.results import (
    ErrorInfo,
    ErrorReply,
    RolloutResult,
    RolloutStart,
    ScoreResult,
)
from rollserve.errors import RollserveError, UnavailableError
from rollserve.ingress.progress import GroupProgress
from rollserve.ingress.rollout import Rollout, Switched
from rollserve.logs import for_caller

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
        caller = service.auth.check(key)
        names = caller is API or caller.role == "admin"
    text = metrics.render(*await service.registry.metrics(), names=names)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="rollserve", version="1", redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_guarded)
    for routes in (admin, openai_routes, responses, anthropic):
        app.include_router(routes.router)
    app.include_router(_open)
    for kind in (HTTPException, RollserveError):
        app.add_exception_handler(kind, lambda _, error: error_reply(error))
    return app
