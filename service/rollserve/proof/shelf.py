"""Finds a reference in the store, or has it computed and keeps it there."""

import asyncio
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from rollserve.errors import RollserveError
from rollserve.proof.probes import Reference, Subject


class Shelf(Protocol):
    async def read_reference(self, key: str) -> bytes | None: ...

    async def keep_reference(self, key: str, data: bytes) -> None: ...


async def find_reference(shelf: Shelf, folder: Path, subject: Subject) -> Reference | str:
    """A text says why transformers gives none."""
    with suppress(ValidationError):
        return Reference.model_validate_json(await shelf.read_reference(subject.key) or b"")
    with tempfile.NamedTemporaryFile(prefix="rollserve-reference-") as output:
        command = sys.executable, "-m", "rollserve.proof.reference", folder, output.name
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
        try:
            await process.communicate(subject.model_dump_json().encode())
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        data = output.read()
    if process.returncode:
        return data.decode() or f"its process ended with {process.returncode}"
    if (found := Reference.model_validate_json(data)).doubt is None:
        with suppress(RollserveError):  # A full store must not keep a replica from starting.
            await shelf.keep_reference(subject.key, data)
    return found
