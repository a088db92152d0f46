"""Ray calls behind plain async functions that raise our own errors."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import RayServeException

from rollserve.core.limits import PART_BYTES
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
    """Has the methods of `Registry`, and calls them on the actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._actor, name)

        async def call(*arguments: Any) -> Any:
            sent = [
                await _share(each) if type(each) in (bytes, memoryview) else each
                for each in arguments
            ]
            with own_errors(UnavailableError("the registry cannot be reached")):
                async with asyncio.timeout(_REGISTRY_SECONDS):
                    return await method.remote(*sent)

        return call


async def _share(data: bytes) -> Any:
    """The registry reads an array in place, and would get a copy of bytes."""
    array = np.frombuffer(data, np.uint8)
    return await asyncio.to_thread(ray.put, array) if len(data) > PART_BYTES else array
