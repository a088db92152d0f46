"""A small file that people edit, or that Kubernetes replaces, while the service runs."""

from pathlib import Path


class FollowedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self.contents = self._glimpsed = self._read()
        """Its bytes, or why there are none."""

    def follow(self) -> bool:
        """Takes a change once two calls have seen it, since the file may be half written."""
        found, before = self._read(), self._glimpsed
        self._glimpsed = found
        if changed := found == before != self.contents:
            self.contents = found
        return changed

    def _read(self) -> bytes | str:
        try:
            return Path(self.path).expanduser().read_bytes()
        except OSError as error:
            return f"it cannot be read: {error.strerror}"
