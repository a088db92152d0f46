"""What a row of an evaluation's input asks for."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from rollserve.evaluation.files import plain_name, read_records

_PROMPT_FIELDS = ("prompt", "text", "messages", "token_ids")
_OPTIONAL_FIELDS = ("continuation", "tools")


@dataclass(frozen=True)
class Row:
    line: int
    id: Any = None
    prompt: dict[str, Any] | None = None
    problem: str | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """Its other columns, for the result."""
    record: dict[str, Any] = field(default_factory=dict, compare=False)
    """All of its columns as they were read, for a grader."""


def read_rows(path: Path, column: str | None = None) -> Iterator[Row]:
    """A bad row comes with its problem. Only a file that cannot be understood at all raises."""
    wanted = _PROMPT_FIELDS if column is None else (plain_name(column),)
    for line, record in read_records(path, wanted):
        try:
            yield (
                Row(line, problem=record) if isinstance(record, str) else _row(line, record, wanted)
            )
        except ValueError as error:
            yield Row(line, problem=f"a column cannot be written as JSON: {error}")


def _row(line: int, record: dict[str, Any], wanted: tuple[str, ...]) -> Row:
    own = {"id", *wanted, *_OPTIONAL_FIELDS}
    fields = {plain_name(name): value for name, value in record.items() if value is not None}
    rest = {name: value for name, value in record.items() if plain_name(name) not in own}
    # Parquet has dates and bytes, and JSON has no NaN.
    data = to_json([fields.get("id"), rest], inf_nan_mode="null", bytes_mode="base64")
    row_id, others = json.loads(data)
    if len(found := [name for name in wanted if name in fields]) != 1:
        problem = f"a row needs one of {', '.join(wanted)}; it has {' and '.join(found) or 'none'}"
        return Row(line, row_id, None, f"{problem}. --column names another", others)
    kind, value = found[0], fields[found[0]]
    if kind not in _PROMPT_FIELDS[1:]:
        chat = isinstance(value, list) and value and isinstance(value[0], dict)
        kind = "messages" if chat else "token_ids" if isinstance(value, list) else "text"
    more = {name: fields[name] for name in _OPTIONAL_FIELDS if name in fields}
    return Row(line, row_id, {kind: value, **more}, others=others, record=record)
