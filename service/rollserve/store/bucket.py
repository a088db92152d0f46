"""Objects in a folder or an object store. A write that has returned survives a power cut."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError

from rollserve.errors import StartError, UnavailableError

# obstore's default is three minutes, and the caller's own retries do better.
_RETRIES: Any = {
    "max_retries": 30,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {
        "init_backoff": timedelta(seconds=0.1),
        "max_backoff": timedelta(seconds=3),
        "base": 2,
    },
}
_PRIVATE_FOLDER, _PRIVATE_FILE = 0o700, 0o600
_RESERVE_KEY = "drafts/reserve"
_RESERVE_BYTES = 256 * 1024


@contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        reason = str(error).partition("\n")[0]
        if "redirect" in str(error).lower():
            reason = "the bucket is in another region, so set AWS_REGION to that"
        raise UnavailableError(f"the store could not {action}: {reason}") from error


@dataclass(frozen=True)
class Entry:
    modified_at: float
    size: int
    tag: str | None
    """Changes whenever the object does."""


class Bucket:
    """Calls block, so run them in a thread."""

    def __init__(self, location: str) -> None:
        self.folder = None
        names_keys = {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE"} & os.environ.keys()
        if location.startswith("s3://") and os.environ.get("AWS_PROFILE") and not names_keys:
            raise StartError(
                "AWS_PROFILE is not read. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which "
                "`aws configure export-credentials --format env` prints, or unset it to use the "
                "machine's role."
            )
        with _reporting("be opened"):
            if "://" in location.removeprefix("file://"):
                self._objects = obstore.store.from_url(location, retry_config=_RETRIES)
            else:
                self.folder = Path(location.removeprefix("file://")).expanduser().absolute()
                self.folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
                self._objects = obstore.store.LocalStore(self.folder)

    def entries(self, prefix: str) -> dict[str, Entry]:
        with _reporting(f"list {prefix}"):
            return {
                entry["path"]: Entry(
                    entry["last_modified"].timestamp(), entry["size"], entry["e_tag"]
                )
                for entry in self._objects.list(prefix).collect()
            }

    def folders(self, prefix: str) -> list[str]:
        with _reporting(f"list {prefix}"):
            found = self._objects.list_with_delimiter(prefix)["common_prefixes"]
        return [path.rpartition("/")[2] for path in found]

    def read(self, key: str) -> bytes | None:
        with _reporting(f"read {key}"), suppress(FileNotFoundError):
            return self._objects.get(key).bytes().to_bytes()
        return None

    def read_range(self, key: str, start: int, size: int) -> Any:
        """At most `size` bytes. None if there is no such key."""
        with _reporting(f"read {key}"), suppress(FileNotFoundError):
            return self._objects.get_range(key, start=start, length=size)
        return None

    def size(self, key: str) -> int | None:
        with _reporting(f"read {key}"), suppress(FileNotFoundError):
            return self._objects.head(key)["size"]
        return None

    def modified_at(self, key: str) -> float | None:
        with _reporting(f"read {key}"), suppress(FileNotFoundError):
            return self._objects.head(key)["last_modified"].timestamp()
        return None

    def create(self, key: str, data: Any, urgent: bool = False) -> bool:
        """Writes only if the key is absent, and tells whether it was."""
        with _reporting(f"write {key}"), suppress(AlreadyExistsError):
            (self._place_urgently if urgent else self._place)(key, data, overwrite=False)
            return True
        return False

    def replace(self, key: str, data: bytes) -> None:
        with _reporting(f"write {key}"):
            self._place_urgently(key, data, overwrite=True)

    def delete(self, key: str) -> None:
        with _reporting(f"delete {key}"), suppress(FileNotFoundError):
            self._objects.delete(key)

    def delete_folder(self, prefix: str) -> None:
        with _reporting(f"delete {prefix}"), suppress(FileNotFoundError):
            if self.folder is not None:
                shutil.rmtree(self.folder / prefix)
            elif keys := list(self.entries(prefix)):
                self._objects.delete(keys)

    def keep_reserve(self) -> None:
        """Weights never take the last of a disk, so that what makes room can still be written."""
        if self.folder is not None and self.size(_RESERVE_KEY) is None:
            self.create(_RESERVE_KEY, os.urandom(_RESERVE_BYTES))

    def _place_urgently(self, key: str, data: bytes, overwrite: bool) -> None:
        try:
            self._place(key, data, overwrite)
        except AlreadyExistsError:
            raise
        except (BaseError, OSError):
            if self.folder is None:
                raise
            self.delete(_RESERVE_KEY)
            self._place(key, data, overwrite)

    def _place(self, key: str, data: bytes, overwrite: bool) -> None:
        if self.folder is None:
            self._objects.put(key, data, mode="overwrite" if overwrite else "create")
            return
        # The name must not reach the disk before the bytes do.
        path = self.folder / (draft := f"drafts/{uuid.uuid4().hex}")
        try:
            _make_private_folders(self.folder, key)
            with _create_private(self.folder, draft) as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            self._objects.rename(draft, key, overwrite=overwrite)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        # obstore does not flush the new name.
        names = [str(self.folder), *key.split("/")]
        for depth in range(len(names), 0, -1):
            descriptor = os.open("/".join(names[:depth]), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _make_private_folders(root: Path, key: str) -> None:
    for folder in reversed(Path(key).parents):
        (root / folder).mkdir(_PRIVATE_FOLDER, exist_ok=True)


def _create_private(root: Path, key: str) -> BinaryIO:
    _make_private_folders(root, key)
    return open(root / key, "xb", opener=partial(os.open, mode=_PRIVATE_FILE))
