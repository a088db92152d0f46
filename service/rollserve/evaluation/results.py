"""Reads what `eval` wrote, or groups that a trainer saved, one to a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import FiniteFloat, ValidationError

from rollserve.core.results import ErrorInfo, Sample, Timing
from rollserve.core.schema import Output
from rollserve.errors import BadRequestError, describe


class GradedSample(Sample):
    reward: FiniteFloat | None = None


class SavedGroup(Output):
    line: int
    """Of its row in `eval`'s input, or else its own."""
    id: Any = None
    prompt_token_ids: list[int] = []
    samples: list[GradedSample] = []
    timing: Timing | None = None
    error: ErrorInfo | None = None

    @property
    def name(self) -> str:
        return f"line {self.line}" if self.id is None else str(self.id)

    @property
    def rewards(self) -> list[float]:
        return [each.reward for each in self.samples if each.reward is not None]


def read_results(path: Path) -> Iterator[SavedGroup]:
    try:
        with path.open("rb") as file:
            for line, text in enumerate(file, 1):
                if text.strip():
                    yield from _groups(text, line, path)
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None


def _groups(text: bytes, line: int, path: Path) -> list[SavedGroup]:
    """A line may also be a whole reply, as `rollserve generate --json` prints it."""
    try:
        found = json.loads(text)
        groups = [found] if {"samples", "error"} & found.keys() else found["groups"]
        return [SavedGroup.model_validate({"line": line} | each) for each in groups]
    except ValidationError as error:
        cause = describe(error.errors())
    except (RecursionError, ValueError) as error:
        cause = f"it is not whole JSON: {error}"
    except (AttributeError, KeyError, TypeError):
        cause = "it has no samples"
    raise BadRequestError(f"line {line} of {path} is not a result of eval or a group; {cause}")
