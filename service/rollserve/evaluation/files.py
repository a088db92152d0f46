"""Reads JSONL, CSV and Parquet, as people and spreadsheets save them, a record at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from rollserve.core import limits
from rollserve.core.schema import parse_json
from rollserve.errors import BadRequestError, quote

Records = Iterator[tuple[int, dict[str, Any] | str]]
"""Each record's line, with its columns or with what is wrong with it."""

_JSON_CELLS = ("messages", "token_ids", "tools")
_DELIMITERS = ",;\t|"
_ROW_CHARACTERS = 16 * limits.MIB
_PARQUET_ROWS = 256


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').lower())


def read_records(path: Path, wanted: tuple[str, ...]) -> Records:
    """A table must have one of the `wanted` columns."""
    if not path.is_file():
        raise BadRequestError(f"{path} is not a file")
    try:
        yield from (_from_parquet if path.suffix.lower() == ".parquet" else _from_text)(
            path, wanted
        )
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end].decode(error.encoding, "ignore")
        raise BadRequestError(
            f"{path} is not valid {error.encoding.upper()} after {quote(near)}. Save it as CSV or "
            "JSONL in UTF-8, or as .parquet."
        ) from None


def _from_parquet(path: Path, wanted: tuple[str, ...]) -> Records:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise BadRequestError(f"reading {path} takes pyarrow, from the parquet extra") from None
    try:
        with parquet.ParquetFile(path) as file:
            _check_header(path, file.schema_arrow.names, wanted)
            batches = file.iter_batches(_PARQUET_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from enumerate(map(_without_nulls, rows), 1)
    except ArrowException as error:
        raise BadRequestError(f"cannot read {path}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A Parquet column gives each row the fields of all rows, as null where it had none."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _from_text(path: Path, wanted: tuple[str, ...]) -> Records:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding) as file:  # Line ends are made alike, also within a cell.
        start, suffix = file.read(4096).lstrip(), path.suffix.lower()
        file.seek(0)
        if start.startswith("["):
            raise BadRequestError(f"{path} is one JSON array; write one object on each line")
        if suffix in (".csv", ".tsv") or not (
            suffix in (".jsonl", ".ndjson", ".json") or start.startswith("{")
        ):
            yield from _from_csv(path, file, wanted)
        else:
            yield from _from_jsonl(file)


def _from_jsonl(file: TextIO) -> Records:
    for line, text in enumerate(iter(lambda: file.readline(_ROW_CHARACTERS), ""), 1):
        if len(text) == _ROW_CHARACTERS and not text.endswith("\n"):
            while (rest := file.readline(_ROW_CHARACTERS)) and not rest.endswith("\n"):
                pass
            yield line, f"the line has over {_ROW_CHARACTERS} characters"
        elif text := text.strip().removeprefix("\ufeff"):
            try:
                record = from_json(text)
            except ValueError as error:
                yield line, f"the line is not valid JSON: {error}"
            else:
                yield line, record if isinstance(record, dict) else "the line is not a JSON object"


def _from_csv(path: Path, file: TextIO, wanted: tuple[str, ...]) -> Records:
    skipped, header = 0, file.readline()
    while header and re.fullmatch(rf'"?sep=."?\s*|[{_DELIMITERS}\s]*', header):
        skipped, header = skipped + 1, file.readline()
    if not header:
        return
    csv.field_size_limit(_ROW_CHARACTERS)
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(_DELIMITERS, key=header.count)
    # Only if the header is spaced so is a space after a delimiter no part of the prompt.
    spaced, lines = f"{delimiter} " in header, itertools.chain([header], file)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        _check_header(path, names := [name.strip() for name in next(reader)], wanted)
        while (line := skipped + reader.line_num + 1) and (cells := next(reader, None)) is not None:
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise csv.Error  # A quote that a script wrote as text has swallowed rows.
            if any(cell.strip() for cell in cells):
                yield line, _named(names, cells)
    except csv.Error:
        raise BadRequestError(
            f"a quote in line {line} of {path} is misplaced. Put a cell that has quotes in quotes, "
            "and double those inside, or save the file as JSONL."
        ) from None


def _check_header(path: Path, names: list[str], wanted: tuple[str, ...]) -> None:
    plain = [plain_name(name) for name in names if name]
    if not {*plain} & {*wanted}:
        raise BadRequestError(
            f"{path} needs a header with one of {', '.join(wanted)}, but has "
            f"{quote(', '.join(names))}. Name the prompts' column with --column."
        )
    for name in {*plain} & {"id", "continuation", "tools", *wanted}:
        if plain.count(name) > 1:
            raise BadRequestError(f"{path} has two columns named {name}")


def _named(names: list[str], cells: list[str]) -> dict[str, Any] | str:
    if any(cell.strip() for cell in cells[len(names) :]):
        return (
            f"the row has {len(cells)} cells and the header {len(names)}; quote a cell that holds "
            "the delimiter"
        )
    try:
        return {
            name: parse_json(cell, name) if plain_name(name) in _JSON_CELLS else cell
            for name, cell in zip(names, cells, strict=False)
            if cell and name
        }
    except BadRequestError as error:
        return str(error)
