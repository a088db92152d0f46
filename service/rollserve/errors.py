"""One error hierarchy for the service, its protocols and the SDK."""

from collections.abc import Mapping, Sequence
from typing import Any

DRAINING_HEADER = "rollserve-draining"
"""Marks a QueueDrainingError, whose code is that of any OverloadedError."""

_PROBLEMS_SHOWN = 3
_QUOTED_CHARACTERS = 200


class RollserveError(Exception):
    """The root of every error that rollserve raises. `code` and `status` go on the wire."""

    code = "internal"
    status = 500


class BadRequestError(RollserveError):
    """The input is wrong, and sending it again will not help."""

    code = "bad_request"
    status = 400


class ContextLengthError(BadRequestError):
    """The prompt leaves no room for a token."""

    code = "context_length"


class UnauthorizedError(RollserveError):
    """The key is missing or unknown."""

    code = "unauthorized"
    status = 401


class ForbiddenError(RollserveError):
    """The key does not open this call."""

    code = "forbidden"
    status = 403


class NotFoundError(RollserveError):
    """No such policy, version, upload or running rollout."""

    code = "not_found"
    status = 404


class ConflictError(RollserveError):
    """The call contradicts the service's state."""

    code = "conflict"
    status = 409


class ExpiredError(RollserveError):
    """The version existed, but retention has removed its weights."""

    code = "expired"
    status = 410


class TooLargeError(RollserveError):
    """The body or the adapter is over a stated limit."""

    code = "too_large"
    status = 413


class OverloadedError(RollserveError):
    """Too much is in progress. Try again shortly."""

    code = "overloaded"
    status = 429


class QueueDrainingError(OverloadedError):
    """The queue is full but moving, so a caller that waits will get in."""


class UnavailableError(RollserveError):
    """The service could not be reached, or had no capacity in time."""

    code = "unavailable"
    status = 503


class CorruptError(RollserveError):
    """Stored weights are not those that were pushed."""


class StartError(RollserveError):
    """The service cannot start as configured."""


class ReplicaLostError(UnavailableError):
    """A replica or its engine died while it held a group."""


class EngineDiedError(ReplicaLostError):
    """The engine died while it ran the group, which may be the cause."""


_WIRE_ERRORS = (
    BadRequestError,
    ContextLengthError,
    UnauthorizedError,
    ForbiddenError,
    NotFoundError,
    ConflictError,
    ExpiredError,
    TooLargeError,
    OverloadedError,
    UnavailableError,
)


def from_wire(message: str, code: str | None = None, status: int | None = None) -> RollserveError:
    """The error that a reply stands for: by its code, or else by its HTTP status."""
    by_code = (kind for kind in _WIRE_ERRORS if kind.code == code)
    by_status = (kind for kind in _WIRE_ERRORS if kind.status == status)
    return (next(by_code, None) or next(by_status, RollserveError))(message)


def quote(text: object) -> str:
    """A caller's text for a message: escaped, and short enough for a gRPC trailer."""
    quoted = ascii(text)
    return quoted if len(quoted) <= _QUOTED_CHARACTERS else quoted[:_QUOTED_CHARACTERS] + "..."


def describe(problems: Sequence[Mapping[str, Any]]) -> str:
    """Pydantic's list of problems as one line that names the fields and omits their values."""
    lines = []
    for problem in problems[:_PROBLEMS_SHOWN]:
        place = quote(".".join(str(part) for part in problem["loc"]))[1:].removesuffix("'")
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            reason = "unknown or unsupported field"
        lines.append(f"{place}: {reason}" if place else reason)
    more = len(problems) - _PROBLEMS_SHOWN
    return "; ".join(lines) + (f"; and {more} more" if more > 0 else "")
