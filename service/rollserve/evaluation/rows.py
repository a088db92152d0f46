"""Reads prompts from JSONL or CSV, as people and spreadsheets save them, a row at a time."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from rollserve.core import limits
from rollserve.core.schema import check_json, parse_json
from rollserve.errors import BadRequestError, quote

_PROMPT_FIELDS = ("prompt", "text", "messages", "token_ids")
_JSON_CELLS = ("messages", "token_ids", "tools")
_FIELDS = ("id", "continuation", "tools", *_PROMPT_FIELDS)
_DELIMITERS = ",;\t|"
_UNDECODABLE = re.compile("[\udc80-\udcff]")
_ROW_CHARACTERS = 16 * limits.MIB


@dataclass(frozen=True)
class Row:
    line: int
    id: Any = None
    prompt: dict[str, Any] | None = None
    problem: str | None = None


def read_rows(path: Path) -> Iterator[Row]:
    """A bad row comes with its problem. Only a file that cannot be understood at all raises."""
    with _open(path) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if start.startswith("["):
            raise BadRequestError(
                f"{path} is one JSON array; write one object on each line instead"
            )
        tabular = path.suffix.lower() in (".csv", ".tsv") or not (
            path.suffix.lower() in (".jsonl", ".ndjson", ".json") or start.startswith("{")
        )
        yield from _from_csv(path, file) if tabular else _from_jsonl(file)


def _open(path: Path) -> TextIO:
    try:
        if not path.is_file():
            raise BadRequestError(f"{path} is not a file")
        with path.open("rb") as file:
            start = file.read(4)
        if start.startswith((b"PK\3\4", b"PAR1", b"\x1f\x8b", b"\xd0\xcf")):
            raise BadRequestError(
                f"{path} is a spreadsheet, Parquet or compressed; save it as CSV or JSONL"
            )
        wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # Line ends are made alike, also those within a cell.
        return path.open(
            encoding="utf-16" if wide else "utf-8-sig",
            errors="replace" if wide else "surrogateescape",
        )
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None


def _from_jsonl(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(iter(lambda: file.readline(_ROW_CHARACTERS), ""), 1):
        if len(text) == _ROW_CHARACTERS and not text.endswith("\n"):
            while (rest := file.readline(_ROW_CHARACTERS)) and not rest.endswith("\n"):
                pass
            yield Row(line, problem=f"the line has over {_ROW_CHARACTERS} characters")
        elif text := text.strip().removeprefix("\ufeff"):
            try:
                yield _row(line, parse_json(_decoded(text), "the line"))
            except BadRequestError as error:
                yield Row(line, problem=str(error))


def _from_csv(path: Path, file: TextIO) -> Iterator[Row]:
    skipped, first = 0, file.readline()
    declared = re.fullmatch(r'"?sep=(.)"?\s*', first)
    while first and (not first.strip(f"{_DELIMITERS} \n") or (declared and not skipped)):
        skipped, first = skipped + 1, file.readline()
    if not first:
        return
    headers = {
        each: [*map(_field, next(csv.reader([first], delimiter=each)))] for each in _DELIMITERS
    }
    fitting = [each for each, names in headers.items() if set(names) & set(_PROMPT_FIELDS)]
    if not fitting:
        raise BadRequestError(
            f"{path} needs a header with one of {', '.join(_PROMPT_FIELDS)}, but starts "
            f"with {quote(first.strip())}"
        )
    names = headers[delimiter := fitting[0]]
    if repeated := [name for name in _FIELDS if names.count(name) > 1]:
        raise BadRequestError(f"{path} has two columns named {repeated[0]}")
    csv.field_size_limit(_ROW_CHARACTERS)
    # Only if the header is spaced so is a space after a delimiter no part of the prompt.
    spaced = f"{delimiter} " in first
    reader = csv.reader(file, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        line = skipped + reader.line_num + 2
        try:
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells):
                yield _row(line, _named(names, cells))
        except csv.Error as error:
            last = skipped + reader.line_num + 1
            yield Row(line, problem=f"a quote is misplaced in lines {line} to {last}: {error}")
        except BadRequestError as error:
            yield Row(line, problem=str(error))


def _named(names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise BadRequestError(
            f"the row has {len(cells)} cells and the header {len(names)}; quote a cell "
            "that holds the delimiter"
        )
    named = {
        name: _decoded(cell)
        for name, cell in zip(names, cells, strict=False)
        if cell and name in _FIELDS
    }
    return {
        name: parse_json(cell, name) if name in _JSON_CELLS else cell
        for name, cell in named.items()
    }


def _decoded(text: str) -> str:
    if _UNDECODABLE.search(text) or "\0" in text:
        raise BadRequestError("the line is not UTF-8; save the file as UTF-8")
    return text


def _field(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').lower())


def _row(line: int, given: Any) -> Row:
    if not isinstance(given, dict):
        raise BadRequestError("the line is not a JSON object")
    fields = {_field(name): value for name, value in given.items() if value is not None}
    try:
        row_id = check_json(fields.get("id"), limits.METADATA_BYTES)
    except ValueError as error:
        raise BadRequestError(f"id: {error}") from None
    prompts = [name for name in _PROMPT_FIELDS if name in fields]
    if len(prompts) != 1:
        found = " and ".join(prompts) or "none"
        return Row(
            line, row_id, problem=f"a row needs one of {', '.join(_PROMPT_FIELDS)}; it has {found}"
        )
    kind, value = prompts[0], fields[prompts[0]]
    if kind == "prompt":
        chat = isinstance(value, list) and value and isinstance(value[0], dict)
        kind = "messages" if chat else "token_ids" if isinstance(value, list) else "text"
    more: dict[str, Any] = {
        name: fields[name] for name in ("continuation", "tools") if name in fields
    }
    return Row(line, row_id, {kind: value, **more})
