"""The service's own log: one JSON object a line. No key and no prompt is ever given to it."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from rollserve.errors import RollserveError
from rollserve.settings import Settings

_RETRY_SECONDS = 1.0
_FILE_BYTES = 256 * 2**20

_log = logging.getLogger("rollserve")


class _JsonFormatter(logging.Formatter):
    def __init__(self, part: str) -> None:
        super().__init__()
        self._part = part

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "part": self._part,
            "pid": record.process,
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _BoundedFile(WatchedFileHandler):
    """Several processes write it. The one that finds it full renames it, and the others notice."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if (path := Path(self.baseFilename)).lstat().st_size > _FILE_BYTES:
                path.replace(f"{path}.1")
        with suppress(OSError):  # A log that cannot be opened again must fail no request.
            super().emit(record)


def start(settings: Settings, part: str) -> None:
    """Call once in each of the service's processes."""
    handler: logging.Handler = logging.StreamHandler()
    failure = None
    try:
        handler = _BoundedFile(settings.log_file) if settings.log_file else handler
    except OSError as error:
        failure = error
    handler.setFormatter(_JsonFormatter(part))
    _log.handlers, _log.propagate = [handler], False
    _log.setLevel(logging.INFO)
    if failure is not None:
        warn("cannot open log_file", error=failure)


def redirect_output(path: str) -> None:
    """That of this process, and of those that it starts."""
    with open(path, "a") as file:  # noqa: PTH123
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)


def tell(event: str, **fields: object) -> None:
    _log.info(event, extra={"fields": fields})


def warn(event: str, **fields: object) -> None:
    _log.warning(event, extra={"fields": fields})


def for_caller(error: BaseException) -> RollserveError:
    """Our own errors are written for callers. Any other goes to the log, not into a reply."""
    if isinstance(error, RollserveError):
        return error
    _log.error("unexpected error", exc_info=error)
    return RollserveError("internal error; the service's log has the details")


async def repeat(chore: Callable[[], Awaitable[object]], seconds: float) -> None:
    """For upkeep that must go on for good, whatever fails in one round of it."""
    while True:
        try:
            await chore()
        except Exception as error:
            warn("upkeep failed", error=for_caller(error))
            await asyncio.sleep(seconds or _RETRY_SECONDS)
        else:
            await asyncio.sleep(seconds)
