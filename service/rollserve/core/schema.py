"""What the types that cross the wire have in common."""

import json
import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import core_schema, from_json

from rollserve.core import limits
from rollserve.errors import BadRequestError, describe

M = TypeVar("M", bound=BaseModel)


class Input(BaseModel):
    """Sent by a caller: an unknown field is refused, and null means the same as absent."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Output(BaseModel):
    """Sent by the service: an unknown field is ignored, so an older SDK reads newer replies."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    def wire(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


def check_json(value: Any, max_bytes: int | None) -> Any:
    """Refuses free-form data that could not be stored as JSON and read back."""

    def visit(node: Any, depth: int) -> None:
        if depth > limits.JSON_DEPTH:
            raise ValueError(f"nested deeper than {limits.JSON_DEPTH} levels")
        if isinstance(node, dict | list | tuple):
            for child in node.values() if isinstance(node, dict) else node:
                visit(child, depth + 1)
        elif isinstance(node, float):
            if not math.isfinite(node):
                raise ValueError(f"{node} is not a JSON number")
        elif not isinstance(node, str | int | None):
            raise ValueError(f"Object of type {type(node).__name__} is not JSON serializable")

    visit(value, 0)
    try:
        if max_bytes and len(json.dumps(value, ensure_ascii=False).encode()) > max_bytes:
            raise ValueError(f"larger than {max_bytes} bytes")
    except TypeError as error:
        raise ValueError(str(error)) from error
    return value


def bounded_json(max_bytes: int | None = None) -> AfterValidator:
    """Without `max_bytes`, the limit is that of the request."""
    return AfterValidator(lambda value: check_json(value, max_bytes))


Metadata = Annotated[dict[str, Any], bounded_json(limits.METADATA_BYTES)]


@dataclass(frozen=True)
class Packed:
    """Marks token ids, which are checked as a list and then kept as an array."""

    min_length: int = 0
    max_length: int | None = None

    def __get_pydantic_core_schema__(self, *_: object) -> core_schema.CoreSchema:
        def pack(given: Any, check: Callable[[Any], list[int]]) -> "array[int]":
            packed = isinstance(given, array) and given.typecode == "i"
            return given if packed and given and not self.max_length else array("i", check(given))

        token = core_schema.int_schema(strict=True, ge=-(2**31), lt=2**31)
        return core_schema.no_info_wrap_validator_function(
            pack,
            core_schema.list_schema(token, fail_fast=True, **vars(self)),
            serialization=core_schema.plain_serializer_function_ser_schema(array.tolist),
        )


if TYPE_CHECKING:
    Ids = array[int]
else:
    Ids = array


def parse(kind: type[M], given: Any, name: str | None = None) -> M:
    """A fault of the whole, and not of one field, is reported under `name`."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        if name is not None and not problems[0]["loc"]:
            problems[0]["loc"] = (name,)
        raise BadRequestError(describe(problems)) from None


def parse_json(text: str | bytes, what: str) -> Any:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise BadRequestError(f"{what} is not valid JSON: {error}") from None
