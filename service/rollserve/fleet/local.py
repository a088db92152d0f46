"""A private Ray on this machine: it talks to loopback only, and leaves nothing behind.

Ray runs under a child process, so that this one stays free to report and to clean up.
"""

import ctypes
import json
import os
import re
import secrets
import shutil
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import SecretStr

from rollserve.core import addresses, limits
from rollserve.errors import StartError
from rollserve.settings import Settings

HOME_VARIABLE = "_ROLLSERVE_HOME"

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 10.0
_LOG_DELAY_SECONDS = 2.0
# Ray's sockets lie some 80 characters below the folder, and a socket's path has at most 107.
_LONGEST_TEMP_FOLDER = 12
# A worker on a CPU also complains of having no NVIDIA driver, whenever it shuts down.
_ENGINE_ERROR = re.compile(
    r"\((?:EngineCore|Worker)\w* pid=.*?\b([\w.]*(?:Error|Exception): (?!Found no NVIDIA).+)"
)


def check_ports(settings: Settings) -> None:
    """Serve would notice a taken port only after minutes, and gRPC binds every address."""
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    for host, port in ((settings.host, settings.port), (everywhere, settings.grpc_port)):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            socket.create_server((host, port), family=family, dualstack_ipv6=host == "::").close()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
            raise StartError(f"cannot listen on {addresses.join(host, port)}: {reason}") from None


def private_environment(folder: Path) -> dict[str, str]:
    """For a Ray that reaches only loopback, and keeps its files in `folder`."""
    # Without this file in its home, Ray asks cloud metadata addresses where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("ROLLSERVE_") and name != "RAY_ADDRESS"
    }
    return inherited | {
        "HOME": str(folder),
        HOME_VARIABLE: str(Path.home()),
        "TMPDIR": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        # Ray copies each part of a push several times. With these, the copies reuse memory, and
        # do not wait for the kernel to find new pages.
        "MALLOC_MMAP_THRESHOLD_": str(32 * limits.MIB),
        "MALLOC_TOP_PAD_": str(64 * limits.MIB),
        "MALLOC_TRIM_THRESHOLD_": str(128 * limits.MIB),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_COLOR_PREFIX": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # A push's parts then pass through the proxy inside calls. In the object store, they would
        # leave it holding pages from all over shared memory.
        "RAY_max_direct_call_object_size": str(limits.PART_BYTES + limits.MIB),
        "RAY_process_group_cleanup_enabled": "1",
        # On a busy machine, Ray's defaults starve its workers and then give up on them.
        "RAY_worker_niceness": "0",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "rollserve.fleet.proxy.http_middleware",
        "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
        "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(limits.MULTIPART_BYTES),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def adopt_orphans() -> None:
    """They become children of this process instead of init's, so that `clean_up` finds them."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def clean_up(folder: Path) -> None:
    """Ends every descendant of this process, and removes their files."""
    # Nothing here has state to save. Python's resource trackers get time to end by
    # themselves, since they free the shared memory of the processes that were killed.
    spare_trackers = True
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                if not (spare_trackers and "resource_tracker" in " ".join(child.cmdline())):
                    child.kill()
        psutil.wait_procs(children, _EXIT_SECONDS)
        spare_trackers = False
    shutil.rmtree(folder, ignore_errors=True)


class LocalCluster:
    """Ends every child of this process when it closes, so use it in a process of its own."""

    def __init__(self, settings: Settings, log: Path) -> None:
        self._settings = settings
        self._log = log

    def __enter__(self) -> Self:
        adopt_orphans()
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER
        self._folder = Path(tempfile.mkdtemp(prefix="rollserve-", dir=None if short else "/tmp"))
        reader, writer = os.pipe()
        self._events = os.fdopen(reader)
        self._log.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._log.open("w") as log:
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", "rollserve.fleet.driver"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=private_environment(self._folder),
                pass_fds=[writer],
                start_new_session=True,
                text=True,
            )
        os.close(writer)
        settings = {
            name: value.get_secret_value() if isinstance(value, SecretStr) else value
            for name, value in self._settings
        }
        orders = {"settings": settings, "folder": str(self._folder), "events": writer}
        print(json.dumps(orders), file=self._driver.stdin, flush=True)
        return self

    def wait_until_ready(self, on_progress: Callable[[str], None]) -> None:
        for line in self._events:
            kind, message = json.loads(line)
            if kind == "ready":
                return
            if kind == "failed":
                raise StartError(f"{self._root_cause(message)}\nThe full log is {self._log}")
            on_progress(message)
        raise StartError(f"Ray stopped while starting. The full log is {self._log}")

    def wait(self) -> None:
        """Returns only if Ray stops. Meanwhile it reaps the orphans that this process adopts."""
        while os.wait()[0] != self._driver.pid:
            pass

    def __exit__(self, *_: object) -> None:
        clean_up(self._folder)

    def _root_cause(self, message: str) -> str:
        """When its core fails to start, vLLM only points at the log."""
        if "root cause" not in message:
            return message
        time.sleep(_LOG_DELAY_SECONDS)
        cause = _ENGINE_ERROR.search(self._log.read_text(errors="replace"))
        return f"vLLM could not start: {cause[1]}" if cause else message
