"""An evaluation's output. Results are in their rows' order, so its length says what is done."""

import fcntl
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollserve.core.schema import Output
from rollserve.errors import BadRequestError, ConflictError


class Plan(Output):
    """Kept beside the output, as OUTPUT.run, so that a resumed run is the same run."""

    format: int = 1
    input_sha256: str
    options: dict[str, Any]
    policy: str | None
    """With its version."""


def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_plan(output: Path) -> Plan | None:
    try:
        return Plan.model_validate_json(_plan_path(output).read_bytes())
    except (OSError, ValidationError):
        return None


def _plan_path(output: Path) -> Path:
    return output.with_name(output.name + ".run")


class Journal:
    def __init__(self, path: Path) -> None:
        self.rows = self.failed = 0
        self._path = path
        self._plan_path = _plan_path(path)
        try:
            self._file = path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(f"another evaluation is writing {path}") from None
        except OSError as error:
            raise BadRequestError(f"cannot write {path}: {error.strerror}") from None

    def close(self) -> None:
        self._file.close()

    def earlier_plan(self) -> Plan | None:
        """Of the run whose results are here, if there are any."""
        if not os.fstat(self._file.fileno()).st_size:
            return None
        if (plan := read_plan(self._path)) is None:
            raise ConflictError(
                f"{self._path} exists, and without {self._plan_path.name} it cannot be resumed; "
                "remove it or choose another"
            )
        return plan

    def begin(self, plan: Plan) -> None:
        """Counts what is there, and drops a line that a kill cut short."""
        if self.earlier_plan() is None:
            with self._plan_path.open("w") as file:
                file.write(plan.model_dump_json())
                file.flush()
                os.fsync(file.fileno())
        self._file.seek(whole := 0)
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.truncate(whole)
                break
            try:
                self._count(json.loads(line))
            except (TypeError, ValueError):
                raise ConflictError(f"line {self.rows + 1} of {self._path} is damaged") from None
            whole += len(line)

    def write(self, results: list[dict[str, Any]]) -> None:
        try:
            self._file.write("".join(json.dumps(result) + "\n" for result in results).encode())
            self._file.flush()
        except OSError as error:
            raise BadRequestError(f"cannot write {self._path}: {error.strerror}") from None
        for result in results:
            self._count(result)

    def _count(self, result: dict[str, Any]) -> None:
        self.rows += 1
        self.failed += "error" in result
