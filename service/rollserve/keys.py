"""The keys that a local service makes for itself, kept where the local CLI and SDK find them."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

KeyName = Literal["api_key", "admin_key"]


def folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "rollserve"


def find(name: KeyName) -> str | None:
    try:
        return (folder() / name).read_text().strip() or None
    except OSError:
        return None


def find_or_make(name: KeyName) -> str:
    path = folder() / name
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place, so that two services that start at once end up with the same key.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(32))
            draft.flush()
            path.hardlink_to(draft.name)
    return path.read_text().strip()
