"""Leaves a node that Ray is draining, as when its pod ends. Serve takes no notice of that.

As a program, this is the pod's preStop hook: `python -m rollserve.fleet.leaving SECONDS [NODE]`.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import ray
from ray._private.state import state
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from rollserve import logs

_POLL_SECONDS = 2.0
_ASK_SECONDS = 30
_HEADLESS_SECONDS = 10.0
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


def _exit_without_head(address: str) -> None:
    """When the whole cluster is deleted, Ray's client would wait minutes for its head."""
    (host, _, port), seen_at = address.rpartition(":"), time.monotonic()
    while time.monotonic() - seen_at < _HEADLESS_SECONDS:
        with (
            suppress(OSError),
            socket.create_connection((host.strip("[]"), int(port)), _POLL_SECONDS),
        ):
            seen_at = time.monotonic()
        time.sleep(_POLL_SECONDS)
    os._exit(0)


def drain(seconds: str, name: str | None = None) -> None:
    """Returns once Ray has left this node, which it does when nothing runs there any more."""
    address = os.environ["RAY_ADDRESS"]
    threading.Thread(target=_exit_without_head, args=[address], daemon=True).start()
    head = GcsClient(address=address)
    name = name or ray.util.get_node_ip_address()
    deadline = int((time.time() + float(seconds)) * 1000)

    def living() -> list[bytes]:
        nodes = head.get_all_node_info(timeout=_ASK_SECONDS).values()
        return [
            each.node_id for each in nodes if each.node_name == name and each.state == each.ALIVE
        ]

    for node in living():
        head.drain_node(node.hex(), DRAIN_NODE_REASON_PREEMPTION, "the pod is ending", deadline)
    while living():
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    drain(*sys.argv[1:])
