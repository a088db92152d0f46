"""Ray calls behind plain async functions that raise our own errors."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import RayServeException

from rollserve.errors import RollserveError, UnavailableError

# Ray retries a call while the registry restarts. This bounds a restart that never succeeds.
_REGISTRY_SECONDS = 600.0


@contextmanager
def own_errors(lost: RollserveError) -> Iterator[None]:
    """Ray wraps a remote error together with its traceback, which no reply may hold."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RollserveError):
            raise error.cause from None
        if isinstance(error.cause, TaskCancelledError):
            raise lost from error
        raise
    except (RayError, RayServeException, TimeoutError) as error:
        raise lost from error


class RegistryLink:
    """Stands for the `Registry`, for a part of it or for a method. A call goes to the actor."""

    def __init__(self, actor: Any, path: tuple[str, ...] = ()) -> None:
        self._actor = actor
        self._path = path

    def __getattr__(self, name: str) -> "RegistryLink":
        return RegistryLink(self._actor, (*self._path, name))

    async def __call__(self, *given: Any) -> Any:
        # The registry reads an array in place, and would get a copy of bytes.
        sent = [np.frombuffer(e, np.uint8) if isinstance(e, memoryview) else e for e in given]
        with own_errors(UnavailableError("the registry cannot be reached")):
            async with asyncio.timeout(_REGISTRY_SECONDS):
                return await self._actor.call.remote(".".join(self._path), *sent)
