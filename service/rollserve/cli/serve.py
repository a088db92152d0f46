"""`rollserve serve`: the whole service on this machine."""

import os
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from pydantic import SecretStr

from rollserve import keys
from rollserve.core import addresses
from rollserve.errors import RollserveError, StartError
from rollserve.settings import Settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REMIND_SECONDS = 15.0


class _Progress:
    """Prints each step of the start, and repeats one that takes long."""

    def __init__(self) -> None:
        self._began = self._said_at = time.monotonic()
        self._said = ""

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if message != self._said or now - self._said_at > _REMIND_SECONDS:
            self._said, self._said_at = message, now
            _say(f"[{now - self._began:3.0f} s] {message}")


def serve(*, settings: Annotated[Settings, Parameter(name="*")]) -> None:
    """Run the service on this machine, on its GPUs or else its CPU, until Ctrl-C or SIGTERM."""
    if not all(map(find_spec, ("ray", "obstore", "vllm"))):
        raise StartError(
            "serving needs the server extra and the gpu or cpu one; see Install in the README"
        )
    from rollserve.api.auth import Auth
    from rollserve.fleet.local import LocalCluster, check_ports
    from rollserve.store.layout import Store, location
    from rollserve.weights import checkpoint

    for number in _STOP_SIGNALS:
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    progress = _Progress()
    check_ports(settings)
    progress(f"Finding {settings.model}")
    record = Store(location(settings)).model()
    found = checkpoint.locate(settings, record.card.identity if record else None)
    # Replicas then load the very commit that was just downloaded.
    settings.revision, settings.store = found.identity.revision, location(settings)
    key_source = _provide_keys(settings)
    Auth(settings)  # A fault in a file of keys shows before Ray starts.

    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    log = state / "rollserve" / f"serve-{settings.port}.log"
    if settings.log_file is None:
        settings.log_file = str(log.with_suffix(".jsonl"))
        Path(settings.log_file).unlink(missing_ok=True)
    progress(f"Logging to {settings.log_file}, and Ray and vLLM to {log}")
    with LocalCluster(settings, log) as cluster:
        try:
            cluster.wait_until_ready(progress)
            progress(f"Serving {settings.model}")
            host = addresses.reachable(settings.host)
            _say(f"  REST   http://{addresses.join(host, settings.port)}")
            _say(f"  gRPC   grpc://{addresses.join(host, settings.grpc_port)}")
            _say(f"  store  {settings.store}\n  keys   {key_source}")
            cluster.wait()
        finally:
            _ignore_stop_signals()
    raise RollserveError(f"Ray stopped. The log is {log}")


def _provide_keys(settings: Settings) -> str:
    if not settings.auth:
        return "none: anyone who can connect may sample and push"
    has_api_key = settings.api_key or settings.api_key_file
    has_admin_key = settings.admin_key or settings.admin_key_file
    if has_api_key and has_admin_key:
        return "as given"
    try:
        if not has_api_key:
            settings.api_key = SecretStr(keys.find_or_make("api_key"))
        if not has_admin_key:
            settings.admin_key = SecretStr(keys.find_or_make("admin_key"))
    except OSError as error:
        raise StartError(
            f"cannot keep keys in {keys.folder()}: {error.strerror}. "
            "Set ROLLSERVE_API_KEY and ROLLSERVE_ADMIN_KEY."
        ) from None
    return f"in {keys.folder()}, where the CLI and SDK find them"


def _stop(*_: object) -> None:
    _ignore_stop_signals()
    sys.exit(0)


def _ignore_stop_signals() -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
