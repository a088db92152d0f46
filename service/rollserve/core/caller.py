"""Who makes a call."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    """That of its key. Callers share the fleet by it."""
    admin: bool
