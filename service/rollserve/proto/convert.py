"""Between protobuf messages and the plain data that the REST API carries.

The two use the same field names, with four exceptions: `x_json` holds `x` as JSON text, a oneof
stands for a value of several types, NaN stands for the null that starts a prompt's logprobs, and
`Ids` and `Routing` stand for lists within lists.
"""

import json
import math
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from rollserve.core import limits
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError
from rollserve.proto import rollserve_pb2

M = TypeVar("M", bound=Message)

SERVICES = list(rollserve_pb2.DESCRIPTOR.services_by_name.values())
METHODS = {method.name: method for service in SERVICES for method in service.methods}
ERROR_CODE_KEY = "rollserve-code"
STATUS_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.ABORTED,
    410: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.OUT_OF_RANGE,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}

_JSON_SUFFIX = "_json"
_STARTING_WITH_NULL = ("rollserve.v1.Group.prompt_logprobs", "rollserve.v1.Scored.logprobs")


def to_message(kind: type[M], data: dict[str, Any]) -> M:
    return kind(**_arguments(kind.DESCRIPTOR, data))


def _arguments(descriptor: Any, data: Any) -> dict[str, Any]:
    if descriptor.name == "Ids":
        return {"ids": data}
    if descriptor.name == "Routing":
        return {"ids": [each for layer in data for each in layer], "top_k": len(data[0])}
    arguments = {}
    for name, value in data.items():
        if name + _JSON_SUFFIX in descriptor.fields_by_name:
            name, value = name + _JSON_SUFFIX, json.dumps(value)
        elif name in descriptor.oneofs_by_name:
            as_number, as_text = descriptor.oneofs_by_name[name].fields
            name = (as_text if isinstance(value, str) else as_number).name
        field = descriptor.fields_by_name[name]
        if field.full_name in _STARTING_WITH_NULL:
            value = [math.nan if each is None else each for each in value]
        elif field.type == field.TYPE_STRING and isinstance(value, dict):
            value = json.dumps(value)
        elif field.message_type and not _is_map(field):
            nested = field.message_type
            if field.is_repeated:
                value = [_arguments(nested, item) for item in value]
            else:
                value = _arguments(nested, value)
        arguments[name] = value
    return arguments


def from_message(message: Message) -> dict[str, Any]:
    """Absent fields are left out, and so are empty lists: the wire cannot tell them apart."""
    data = {}
    fields: Any = message.DESCRIPTOR.fields
    for field in fields:
        name, value = field.name, getattr(message, field.name)
        if (field.is_repeated and not value) or (field.has_presence and not message.HasField(name)):
            continue
        if name.endswith(_JSON_SUFFIX):
            name, value = name.removesuffix(_JSON_SUFFIX), parse_json(value, name)
        elif field.containing_oneof and len(field.containing_oneof.fields) > 1:
            name = field.containing_oneof.name
        elif field.full_name in _STARTING_WITH_NULL:
            value = [None, *value[1:]]
        elif _is_map(field):
            value = dict(value)
        elif field.is_repeated:
            value = list(map(_item, value) if field.message_type else value)
        elif field.message_type:
            value = from_message(value)
        data[name] = value
    return data


def _item(message: Any) -> Any:
    if message.DESCRIPTOR.name == "Routing":
        ids, width = list(message.ids), message.top_k
        return [ids[start : start + width] for start in range(0, len(ids), width)]
    return list(message.ids) if message.DESCRIPTOR.name == "Ids" else from_message(message)


def read_rollout(data: bytes) -> dict[str, Any]:
    message = read_message(rollserve_pb2.RolloutRequest, data)
    return _read_known(message, message.prompts)


def read_scoring(data: bytes) -> dict[str, Any]:
    message = read_message(rollserve_pb2.ScoreRequest, data)
    return _read_known(message, message.sequences)


def _read_known(message: Message, prompts: Any) -> dict[str, Any]:
    """Fields from a newer .proto would otherwise be ignored in silence."""
    if len(prompts) > limits.PROMPTS:
        raise BadRequestError(f"a request can have at most {limits.PROMPTS} prompts")
    for holder in [message, *prompts]:
        sampling = getattr(holder, "sampling", None)
        for part in (holder, sampling, sampling.structured_outputs) if sampling else [holder]:
            for unknown in UnknownFieldSet(part):
                raise BadRequestError(
                    f"{part.DESCRIPTOR.name} has no field number {unknown.field_number}"
                )
    return from_message(message)


def read_message(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise BadRequestError(f"the request is not a {kind.__name__}") from None


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)
