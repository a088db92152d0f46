"""`rollserve relay`."""

import asyncio
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from rollserve.client.asynchronous import AsyncClient
from rollserve.client.endpoint import find_endpoint
from rollserve.core import addresses
from rollserve.core.policies import check_name
from rollserve.errors import BadRequestError, StartError
from rollserve.relay.names import Names
from rollserve.relay.pause import Pause

_CLOSE_SECONDS = 3.0


def relay(
    *,
    allow: Annotated[list[Path], Parameter(negative="")],
    url: str | None = None,
    policy: str = "relay",
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8001,
    adapter: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    pause_seconds: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 300,
    check_base: bool = True,
) -> None:
    """Look like one vLLM server to a stock trainer on this machine, until Ctrl-C or SIGTERM.

    Args:
        allow: A folder under which the trainer saves its adapters. May be repeated.
        url: The service, over REST. Default: ROLLSERVE_URL, else http://127.0.0.1:8000.
        policy: The policy that loaded adapters become versions of.
        host: A loopback address to listen on.
        port: The port to listen on.
        adapter: NAME=PATH of an adapter to load at the start, like vLLM's --lora-modules.
        pause_seconds: A pause ends by itself after this long, in case the trainer has died.
        check_base: Refuse an adapter that was trained on another base than the service's.
    """
    if find_spec("aiohttp") is None:
        raise StartError('the relay needs the relay extra: pip install ".[relay]"')
    from aiohttp import web

    from rollserve.relay.server import Relay

    endpoint, host = find_endpoint(url, None, None), host.removeprefix("[").removesuffix("]")
    if not endpoint.scheme.startswith("http"):
        raise BadRequestError("the relay needs the service's REST address")
    if not addresses.is_loopback(host):
        raise BadRequestError(
            "the relay holds the keys and asks for none, so --host must be loopback"
        )
    if malformed := [each for each in adapter if not all(each.partition("="))]:
        raise BadRequestError(f"--adapter {malformed[0]} is not NAME=PATH")

    async def run() -> None:
        async with AsyncClient(
            endpoint.url, api_key=endpoint.api_key, admin_key=endpoint.admin_key
        ) as client:
            names = Names(client, check_name(policy), allow, check_base)
            served = Relay(
                endpoint, client, await client.status(), names, Pause(client, pause_seconds)
            )
            for each in adapter:
                await names.load(*each.split("=", 1))
            runner = web.AppRunner(served.app(), handler_cancellation=True, shutdown_timeout=1)
            await runner.setup()
            try:
                await web.TCPSite(runner, host, port, backlog=4096).start()
            except OSError as error:
                raise StartError(
                    f"cannot listen on {addresses.join(host, port)}: {error.strerror}"
                ) from None
            stopping = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stopping.set)
            print(
                f"Relaying http://{addresses.join(host, port)} to {endpoint.url}",
                file=sys.stderr,
                flush=True,
            )
            await stopping.wait()
            await runner.cleanup()
            # Pins expire by themselves, so a service that is away is not waited for.
            await asyncio.wait([asyncio.create_task(names.close())], timeout=_CLOSE_SECONDS)

    asyncio.run(run())
