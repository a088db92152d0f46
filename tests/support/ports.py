"""Ports that stay free until a server that is slow to start binds them."""

import random
import socket
from contextlib import suppress

# Above those of Ray's workers, and below those that the kernel hands to any new socket.
_PORTS = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def free_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")
