"""What the types that cross the wire have in common."""

import json
import math
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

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


def check_json(value: Any, max_bytes: int) -> Any:
    """Refuses free-form data that could not be stored as JSON and read back."""

    def visit(node: Any, depth: int) -> None:
        if depth > limits.JSON_DEPTH:
            raise ValueError(f"nested deeper than {limits.JSON_DEPTH} levels")
        if isinstance(node, dict | list | tuple):
            for child in node.values() if isinstance(node, dict) else node:
                visit(child, depth + 1)
        elif isinstance(node, float) and not math.isfinite(node):
            raise ValueError(f"{node} is not a JSON number")

    visit(value, 0)
    try:
        size = len(json.dumps(value, ensure_ascii=False).encode())
    except TypeError as error:
        raise ValueError(str(error)) from error
    if size > max_bytes:
        raise ValueError(f"larger than {max_bytes} bytes")
    return value


def bounded_json(max_bytes: int) -> AfterValidator:
    return AfterValidator(lambda value: check_json(value, max_bytes))


Metadata = Annotated[dict[str, Any], bounded_json(limits.METADATA_BYTES)]


def parse(kind: type[M], given: Any) -> M:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise BadRequestError(describe(error.errors(include_input=False))) from None


def parse_json(text: str | bytes, what: str) -> Any:
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise BadRequestError(f"{what} is not valid JSON: {error}") from None
