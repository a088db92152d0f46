"""The process that runs a private Ray with the application on it, for `LocalCluster`.

It reads its orders from standard input, writes events to a pipe, and ends when its input closes.
"""

import asyncio
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import ray
from ray import serve

from rollserve.core import addresses, limits
from rollserve.errors import RollserveError, StartError
from rollserve.fleet import app, proxy, registry
from rollserve.fleet.local import adopt_orphans, clean_up
from rollserve.settings import Settings

_POLL_SECONDS = 0.25

Tell = Callable[[str, str], None]


def _start(settings: Settings, folder: str, tell: Tell) -> None:
    needed = app.gpus_per_replica(settings) * settings.first_replicas
    tell("progress", "Starting Ray")
    os.environ[proxy.HOST_VARIABLE] = settings.host
    ray.init(
        address="local",
        include_dashboard=False,
        # Nothing reserves a CPU, but Ray starts a worker for each. These become Serve's controller
        # and proxy, the registry, an ingress and a replica.
        num_cpus=5,
        num_gpus=None if needed else 0,
        _temp_dir=folder,
        _system_config={"preload_python_modules": ["rollserve.fleet.prestart"]},
    )
    if (present := int(ray.cluster_resources().get("GPU", 0))) < needed:
        raise StartError(
            f"replicas times tensor_parallel_size is {needed} GPUs, and this machine shows "
            f"{present}. Without a GPU, install the cpu extra instead of the gpu one."
        )
    tell("progress", "Starting the ingress")
    serve.start(
        http_options={
            "host": settings.host,
            "port": settings.port,
            # This counts from when the kernel has a reply's end. Linux resets a closed connection
            # that nobody reads after about five minutes, and drops what is unsent.
            "keep_alive_timeout_s": limits.READER_PAUSE_SECONDS,
        },
        grpc_options={"port": settings.grpc_port, "grpc_servicer_functions": app.GRPC_SERVICES},
        logging_config=app.LOGGING,
    )
    target = serve.RunTarget(app.build(settings), name="rollserve")
    serve.run_many([target], wait_for_applications_running=False)
    asyncio.run(_wait_until_ready(settings, tell))


async def _wait_until_ready(settings: Settings, tell: Tell) -> None:
    link, wanted = registry.connect(settings), settings.first_replicas
    url = f"http://{addresses.join(addresses.reachable(settings.host), settings.port)}/readyz"
    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        while True:
            replicas = (await link.status()).replicas
            for replica in replicas:
                if replica.error is not None:
                    raise StartError(replica.error)
            application = (await asyncio.to_thread(serve.status)).applications["rollserve"]
            if application.status == "DEPLOY_FAILED":
                messages = [part.message for part in application.deployments.values()]
                raise StartError(max(messages, key=len).strip().rpartition("\n")[2])
            ready = sum(replica.state == "ready" for replica in replicas)
            serving = application.status == "RUNNING" and ready >= wanted
            if serving and (await http.get(url)).is_success:
                return
            phases = ", ".join(sorted({each.phase for each in replicas if each.phase}))
            phases = phases or ("starting processes" if ready < wanted else "waiting for Serve")
            tell("progress", f"{ready} of {wanted} replicas ready: {phases}")
            await asyncio.sleep(_POLL_SECONDS)


def _exit_when_input_closes(folder: Path) -> None:
    """That happens only if `serve` was killed, and could not clean up itself."""
    sys.stdin.read()
    clean_up(folder)
    os._exit(0)


def main() -> None:
    orders = json.loads(sys.stdin.readline())
    os.set_inheritable(orders["events"], False)
    events = os.fdopen(orders["events"], "w", buffering=1)
    adopt_orphans()
    watcher = threading.Thread(target=_exit_when_input_closes, args=[Path(orders["folder"])])
    watcher.start()

    def tell(kind: str, message: str) -> None:
        with suppress(BrokenPipeError):
            print(json.dumps([kind, message]), file=events)

    try:
        _start(Settings(**orders["settings"]), orders["folder"], tell)
    except Exception as error:
        tell("failed", str(error) if isinstance(error, RollserveError) else repr(error))
        sys.excepthook(type(error), error, error.__traceback__)
    else:
        tell("ready", "")
    watcher.join()


if __name__ == "__main__":
    main()
