"""Has Serve's proxy bind gRPC to the `host` setting, where it would bind every address."""

import os

from ray.serve._private import default_impl

from rollserve.core import addresses

_HOST = "_ROLLSERVE_GRPC_HOST"


def ask_for(host: str) -> None:
    """Call it before Ray starts, whose processes inherit these."""
    os.environ[_HOST] = host
    os.environ["RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"] = f"{__name__}.bind"


def bind() -> None:
    """The proxy calls this as it starts."""
    add, host = default_impl.add_grpc_address, os.environ[_HOST]
    default_impl.add_grpc_address = lambda server, address: add(
        server, addresses.join(host, int(address.rpartition(":")[2]))
    )
