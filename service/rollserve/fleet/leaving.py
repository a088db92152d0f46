"""Leaves a node that Ray is draining, as when its pod ends. Serve takes no notice of that."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

import ray
from ray._private.state import state

from rollserve import logs

_POLL_SECONDS = 2.0
_LAST_REPLY_SECONDS = 1.0


async def leave_with_node(on_notice: Callable[[], None], busy: Callable[[], object]) -> None:
    """Ends this process once it is idle. Serve then starts a successor elsewhere."""
    node = ray.get_runtime_context().get_node_id()
    while not await asyncio.to_thread(_is_draining, node):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    logs.tell("leaving")
    on_notice()
    was_busy: object = True
    while (is_busy := busy()) or was_busy:
        was_busy = is_busy
        await asyncio.sleep(_LAST_REPLY_SECONDS)
    os._exit(0)


def _is_draining(node: str) -> bool:
    with suppress(Exception):  # While the head restarts, there is nobody to ask.
        return node in state.get_draining_nodes()
    return False
