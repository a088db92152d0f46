"""The relay's routes: vLLM's, with those that TRL, prime-rl and AReaL add."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
from aiohttp import web

from rollserve.client.asynchronous import RETRY_SECONDS, AsyncClient
from rollserve.client.endpoint import Endpoint
from rollserve.client.retry import RetryBudget
from rollserve.core import addresses, limits
from rollserve.core.schema import parse_json
from rollserve.core.status import Status
from rollserve.errors import BadRequestError, ForbiddenError, RollserveError, UnavailableError
from rollserve.relay.names import Names
from rollserve.relay.pause import Pause

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

# TRL asks no earlier release for sampling masks.
_DIALECT = "0.28.0"
_CONNECT_SECONDS = 10.0
_SAMPLING = ("/v1/completions", "/v1/chat/completions", "/inference/v1/generate")
_TRUE = ("1", "on", "t", "true", "y", "yes")
_NCCL = (
    "/init_weight_transfer_engine",
    "/init_broadcaster",
    "/areal_init_weights_update_group",
)


class Relay:
    def __init__(
        self, endpoint: Endpoint, client: AsyncClient, status: Status, names: Names, pause: Pause
    ) -> None:
        self._endpoint = endpoint
        self._client = client
        self._base_names = {None, status.model, status.served_model_name}
        self._names = names
        self._pause = pause

    def app(self) -> web.Application:
        app = web.Application(middlewares=[_guard], client_max_size=limits.REQUEST_BYTES)
        app.cleanup_ctx.append(self._lifetime)
        for paths, handler in (
            (_SAMPLING, self._sample),
            (("/tokenize", "/detokenize"), self._tokenize),
            (("/v1/load_lora_adapter", "/load_lora_adapter"), self._load),
            (("/v1/unload_lora_adapter", "/unload_lora_adapter"), self._unload),
            (("/update_weights", "/areal_update_weights"), self._update),
            (("/pause", "/areal_pause_generation"), self._begin_pause),
            (("/resume", "/areal_continue_generation"), self._resume),
            (("/reset_prefix_cache",), self._reset_cache),
            (_NCCL, self._refuse_nccl),
        ):
            app.add_routes([web.post(path, handler) for path in paths])
        for path, handler in (
            ("/health", self._forward),
            ("/metrics", self._forward),
            ("/openapi.json", self._forward),
            ("/v1/models", self._models),
            ("/server_info", self._server_info),
            ("/version", self._version),
            ("/is_paused", self._is_paused),
        ):
            app.add_routes([web.get(path, handler)])
        return app

    async def _lifetime(self, _: web.Application) -> AsyncIterator[None]:
        pinning = asyncio.create_task(self._names.keep_pins())
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._endpoint.headers(admin=False),
            timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
            trust_env=not self._endpoint.local,
        ) as self._session:
            yield
        pinning.cancel()

    async def _sample(self, request: web.Request) -> web.StreamResponse:
        body = await _read(request)
        # In vLLM, masks are a setting of the server.
        if isinstance(sampling := body.get("sampling_params"), dict) and _truncates(sampling):
            sampling.setdefault("return_sampling_mask", True)
        # The name is looked up only after the pause, during which it may be loaded.
        async with self._pause.admit() as request_id:
            name = body.pop("model", None)
            if not isinstance(name, str | None):
                raise BadRequestError("model must be text")
            body["model"] = (
                self._names.whole if name in self._base_names else self._names.resolve(name or "")
            )
            renamed = (
                [_model_field(model) for model in (body["model"], name)] if body["model"] else []
            )
            return await self._forward(request, body | {"request_id": request_id}, renamed)

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        return await self._forward(request, await _read(request))

    async def _forward(
        self,
        request: web.Request,
        body: dict[str, Any] | None = None,
        renamed: list[bytes] | None = None,
    ) -> web.StreamResponse:
        """Trainers give up at a 429, and some after a few 503s, so the relay waits those out."""
        session = {
            key: value for key, value in request.headers.items() if key.lower() == "x-session-id"
        }
        url = self._endpoint.url.rstrip("/") + request.path
        async for attempt in RetryBudget(RETRY_SECONDS if body else 0).attempts():
            with attempt:
                try:
                    reply = await self._session.request(
                        request.method, url, json=body, headers=session
                    )
                    streams = reply.content_type == "text/event-stream"
                    whole = b"" if streams else await reply.read()
                except (aiohttp.ClientError, TimeoutError) as error:
                    raise UnavailableError(f"cannot reach {self._endpoint.url}: {error}") from None
                # An error in plain text is the proxy's.
                if reply.status in (429, 502, 503, 504) or (
                    reply.status == 500 and whole[:1] != b"{"
                ):
                    raise UnavailableError(f"the service answered {reply.status}: {whole[:500]!r}")

        def rename(data: bytes) -> bytes:
            return data.replace(renamed[0], renamed[1]) if renamed else data

        kind = {"Content-Type": reply.headers.get("Content-Type", "application/json")}
        if not streams:
            return web.Response(body=rename(whole), status=reply.status, headers=kind)
        async with reply:
            await (stream := web.StreamResponse(headers=kind)).prepare(request)
            pending = b""
            async for data in reply.content.iter_any():
                lines, end, pending = (pending + data).rpartition(b"\n")
                await stream.write(rename(lines + end))
            return stream

    async def _load(self, request: web.Request) -> web.Response:
        name, path = await _fields(request, "lora_name", "lora_path")
        if name in self._base_names:
            raise BadRequestError("lora_name is the base model's name")
        await self._names.load(name, path)
        return _done(f"{name} is {self._names.resolve(name)}")

    async def _update(self, request: web.Request) -> web.Response:
        (path,) = await _fields(request, "model_path" if "areal" in request.path else "weight_dir")
        return _done(f"the model is {await self._names.load_whole(path)}")

    async def _unload(self, request: web.Request) -> web.Response:
        (name,) = await _fields(request, "lora_name")
        await self._names.unload(name)
        return _done(f"{name} is unloaded")

    async def _begin_pause(self, request: web.Request) -> web.Response:
        waits = request.query.get("wait_for_inflight_requests", "").lower() in _TRUE
        await self._pause.begin("wait" if waits else request.query.get("mode", "abort"))
        return _done("paused")

    async def _resume(self, _: web.Request) -> web.Response:
        self._pause.end()
        return _done("resumed")

    async def _is_paused(self, _: web.Request) -> web.Response:
        return web.json_response({"is_paused": self._pause.paused})

    async def _reset_cache(self, _: web.Request) -> web.Response:
        return _done("no cache crosses versions, so none needs a reset")

    async def _refuse_nccl(self, _: web.Request) -> web.Response:
        raise BadRequestError(
            "the relay takes weights from disk, not over NCCL; see docs/training.md"
        )

    async def _version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": _DIALECT})

    async def _models(self, _: web.Request) -> web.Response:
        status = await self._client.status()
        base, length = status.served_model_name, status.limits and status.limits.max_model_len
        common = {"object": "model", "created": 0, "owned_by": "rollserve", "max_model_len": length}
        parents = {base: None} | dict.fromkeys(self._names.loaded(), base)
        cards = [common | {"id": name, "parent": parent} for name, parent in parents.items()]
        return web.json_response({"object": "list", "data": cards})

    async def _server_info(self, _: web.Request) -> web.Response:
        status = await self._client.status()
        if status.limits is None:
            raise UnavailableError("the first replica is still starting")
        model = {"model": status.model, "dtype": f"torch.{status.dtype}"}
        model |= status.limits.model_dump(include={"max_model_len"})
        lora = status.limits.model_dump(include={"max_lora_rank", "max_loras"})
        config = {
            "model_config": model
            | {"logprobs_mode": status.logprobs_mode, "return_sampling_mask": True},
            "lora_config": lora if status.limits.max_loras else None,
            # With more, TRL would merge the adapter and send it over NCCL.
            "parallel_config": {"data_parallel_size": 1},
        }
        return web.json_response({"vllm_config": config})


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The relay holds the keys and asks for none, so no web page may call it."""
    try:
        if "Origin" in request.headers or not addresses.is_loopback(request.url.host or ""):
            raise ForbiddenError("the relay takes no calls from browsers, or under another name")
        return await handler(request)
    except RollserveError as error:
        if request.method == "POST":  # Trainers often swallow the reason.
            print(f"rollserve: {request.path}: {error}", file=sys.stderr, flush=True)
        body = {"success": False, "error": {"code": error.code, "message": str(error)}}
        return web.json_response(body | {"message": str(error)}, status=error.status)


async def _read(request: web.Request) -> dict[str, Any]:
    body = parse_json(await request.read(), "the body")
    if not isinstance(body, dict):
        raise BadRequestError("the body must be a JSON object")
    return body


async def _fields(request: web.Request, *names: str) -> list[str]:
    body = await _read(request)
    for name in names:
        if not (isinstance(body.get(name), str) and body[name]):
            raise BadRequestError(f"{name} is missing")
    return [body[name] for name in names]


def _truncates(sampling: dict[str, Any]) -> bool:
    neutral = {"top_k": (None, 0, -1), "top_p": (None, 1), "min_p": (None, 0)}
    cuts = any(sampling.get(name) not in values for name, values in neutral.items())
    return cuts and sampling.get("temperature") != 0


def _model_field(name: str | None) -> bytes:
    return b'"model":' + json.dumps(name).encode()


def _done(message: str) -> web.Response:
    return web.json_response({"success": True, "message": message})
