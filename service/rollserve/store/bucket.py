"""Objects in a folder or an object store. A write that has returned survives a power cut."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError

from rollserve.core import limits
from rollserve.errors import UnavailableError


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise UnavailableError(f"the store could not {action}: {reason}") from error


class Bucket:
    """Calls block, so run them in a thread."""

    def __init__(self, location: str) -> None:
        self._folder = None
        with _reporting(f"open {location}"):
            if "://" in location.removeprefix("file://"):
                self._objects = obstore.store.from_url(location)
            else:
                self._folder = Path(location.removeprefix("file://")).expanduser().absolute()
                self._folder.mkdir(parents=True, exist_ok=True)
                self._objects = obstore.store.LocalStore(self._folder)

    def keys(self, prefix: str) -> list[str]:
        with _reporting(f"list {prefix}"):
            return sorted(entry["path"] for entry in self._objects.list(prefix).collect())

    def read(self, key: str) -> bytes | None:
        parts = self.read_parts(key)
        return None if parts is None else b"".join(parts)

    def read_parts(self, key: str) -> list[Any] | None:
        with _reporting(f"read {key}"), suppress(FileNotFoundError):
            return list(self._objects.get(key).stream(limits.PART_BYTES))
        return None

    def write(self, key: str, parts: Sequence[Any]) -> None:
        """For a key that nothing refers to yet."""
        with _reporting(f"write {key}"):
            self._objects.put(key, iter(parts))
            self._sync(key)

    def create(self, key: str, data: bytes) -> bool:
        """Writes only if the key is absent, and tells whether it was."""
        with _reporting(f"write {key}"), suppress(AlreadyExistsError):
            self._place(key, data, overwrite=False)
            return True
        return False

    def replace(self, key: str, data: bytes) -> None:
        with _reporting(f"write {key}"):
            self._place(key, data, overwrite=True)

    def delete(self, key: str) -> None:
        with _reporting(f"delete {key}"), suppress(FileNotFoundError):
            self._objects.delete(key)

    def _place(self, key: str, data: bytes, overwrite: bool) -> None:
        if self._folder is None:
            self._objects.put(key, data, mode="overwrite" if overwrite else "create")
            return
        # The name must not reach the disk before the bytes do.
        draft = f"drafts/{uuid.uuid4().hex}"
        try:
            self._objects.put(draft, data)
            self._sync(draft)
            self._objects.rename(draft, key, overwrite=overwrite)
            self._sync(key)
        finally:
            self.delete(draft)

    def _sync(self, key: str) -> None:
        """obstore does not flush what it writes to a folder."""
        if self._folder is None:
            return
        for path in (Path(key), *Path(key).parents):
            descriptor = os.open(self._folder / path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
