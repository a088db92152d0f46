"""The REST routes of `core/calls.py`. All take and give JSON, but for three that carry weights."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import Response
from starlette.datastructures import FormData

from rollserve.api.http import Call, GuardedRoute, guarded_router, reply, stream_reply
from rollserve.api.parsing import parse_body
from rollserve.core import calls, limits
from rollserve.core.policies import VersionDetail, check_name
from rollserve.core.schema import Output, parse, parse_json
from rollserve.errors import BadRequestError, CorruptError, quote
from rollserve.weights.parts import Verifier

_BYTES, _JSON = "application/octet-stream", "application/json"
_BINARY = {"type": "string", "format": "binary"}
_PUSH_FIELDS = {
    "config": {"type": "string", "description": 'PEFT\'s config, or {"full_weights": true}.'},
    "weights": {**_BINARY, "description": "A safetensors file."},
    "metadata": {"type": "string", "description": "A JSON object."},
    "expected_version": {"type": "integer"},
}
_PUSH_FORM = {"type": "object", "properties": _PUSH_FIELDS, "required": ["config", "weights"]}


async def _with_json(kind: type[calls.Call[Any]], call: Call) -> Response:
    body = await call.body() if call.method == "POST" else b""
    if body and "json" not in call.headers.get("content-type", _JSON):
        raise BadRequestError(f"send the body with 'Content-Type: {_JSON}'")
    query = call.query_params if call.method == "GET" else {}
    asked_for = {name: query[name] for name in kind.model_fields if name in query}
    asked = await parse_body(kind, partial(_fields, asked_for | call.path_params), body)
    output = await call.answer(asked)
    return Response(status_code=204) if kind.reply is Output else reply(output)


def _fields(in_path: dict[str, str], body: bytes) -> dict[str, Any]:
    given = parse_json(body or b"{}", "the body")
    if not isinstance(given, dict | None):
        raise BadRequestError("the body must be a JSON object")
    for name in in_path.keys() & (given or {}):
        raise BadRequestError(f"{name} is in the path, so leave it out of the body")
    return (given or {}) | in_path


async def _push(call: Call) -> Response:
    given: dict[str, Any] = {"policy": check_name(call.path_params["policy"])}
    given["idempotency_key"], most = call.headers.get("idempotency-key"), len(_PUSH_FIELDS)
    async with call.form(
        max_files=most, max_fields=most, max_part_size=limits.CONFIG_BYTES
    ) as form:
        fields = await _read_form(form)
    given["weights"] = fields.pop("weights")
    given |= {field: parse_json(text, field) for field, text in fields.items()}
    push = parse(calls.Push, given)
    return reply(await call.answer(push))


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


async def _put_part(call: Call) -> Response:
    await call.answer(parse(calls.PutPart, call.path_params | {"data": await call.body()}))
    return Response(status_code=204)


async def _get_weights(call: Call, part: int | None = None) -> Response:
    asked = parse(calls.GetWeights, call.path_params | {"part": part or 0})
    if part is not None:
        return Response((await call.answer(asked)).data, media_type=_BYTES)
    found = await call.answer(parse(calls.GetVersion, call.path_params))
    whole = await stream_reply(_checked_parts(call, asked.name, found), _BYTES)
    whole.headers["Content-Length"] = str(found.size)
    return whole


async def _checked_parts(call: Call, name: str, found: VersionDetail) -> AsyncGenerator[bytes]:
    """A corrupt file is cut short."""
    verifier = Verifier(found.digest)
    for index in range(found.parts):
        part = await call.answer(calls.GetWeights(name=name, version=found.version, part=index))
        await asyncio.to_thread(verifier.update, part.data)
        if index + 1 == found.parts and not verifier.matches:
            raise CorruptError(f"the weights of {name}@{found.version} are corrupt")
        yield part.data


_CARRY_WEIGHTS: dict[Any, tuple[Callable[..., Awaitable[Response]], dict[str, Any]]] = {
    calls.Push: (_push, {"multipart/form-data": {"schema": _PUSH_FORM}}),
    calls.PutPart: (_put_part, {_BYTES: {"schema": _BINARY}}),
    calls.GetWeights: (_get_weights, {}),
}


def _add_route(kind: type[calls.Call[Any]]) -> None:
    async def with_json(call: Call) -> Response:
        return await _with_json(kind, call)

    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    schema.pop("$defs", None)
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": schema["properties"].pop(name)}
        for name in kind.model_fields
        if f"{{{name}}}" in kind.path
    ]
    if kind.method == "GET" and kind not in _CARRY_WEIGHTS:
        in_query, schema["properties"] = schema["properties"], {}
        in_path += [
            {"name": name, "in": "query", "schema": each} for name, each in in_query.items()
        ]
    schema["required"] = [*schema["properties"].keys() & schema.get("required", [])]
    body = {_JSON: {"schema": schema}} if schema["properties"] else {}
    endpoint, body = _CARRY_WEIGHTS.get(kind, (with_json, body))
    path = kind.path
    for name in ("name", "policy", "request_id"):
        path = path.replace(f"{{{name}}}", f"{{{name}:anything}}")
    router.add_api_route(
        path,
        endpoint,
        methods=[kind.method],
        name=kind.__name__,
        description=kind.__doc__,
        status_code=204 if kind.reply is Output else 200,
        response_model=None if kind.reply is Output or kind is calls.GetWeights else kind.reply,
        openapi_extra={"parameters": in_path}
        | ({"requestBody": {"content": body}} if body else {}),
    )


class _DeclaredRoute(GuardedRoute):
    @property
    def role(self) -> Any:
        return calls.BY_NAME[self.name].role


router = guarded_router(_DeclaredRoute)
for _kind in calls.BY_NAME.values():
    _add_route(_kind)
