"""A real `rollserve serve`, started as a user would."""

import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

import rollserve
from rollserve import keys
from rollserve.core import addresses
from tests.support.ports import free_port

COMMAND = Path(sys.executable).with_name("rollserve")
START_SECONDS = 540


def wait_for(condition, seconds=START_SECONDS, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def openai_client(url, key):
    import openai

    http = httpx.Client(trust_env=False, timeout=120)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def altered_environment(change):
    path = [str(Path(__file__).with_name("altered")), os.environ.get("PYTHONPATH")]
    return {"ALTER_VLLM": change, "PYTHONPATH": os.pathsep.join(filter(None, path))}


class Service:
    def __init__(
        self, model, store, *flags, host="127.0.0.1", command=COMMAND, altered=None, url=None
    ):
        """`altered` names a change to vLLM in tests/support/altered. `url` is a store's."""
        self.store = Path(store)
        self.port, self.grpc_port = free_port(), free_port()
        self.host = addresses.reachable(host.strip("[]"))
        self.url = f"http://{addresses.join(self.host, self.port)}"
        self.grpc_address = addresses.join(self.host, self.grpc_port)
        self._mark = uuid.uuid4().hex
        self._generated = {}
        self._altered = altered
        self._output = self.store.with_name(f"output-{self._mark}")
        own = [
            "--host",
            host,
            "--port",
            self.port,
            "--grpc-port",
            self.grpc_port,
            "--store",
            url or store,
        ]
        # Every process that it starts inherits this folder, and is found by it.
        self.folder = self.store.with_name(f"cwd-{self._mark}")
        self.folder.mkdir()
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [command, "serve", "--model", *map(str, [model, *own, *flags])],
                cwd=self.folder,
                env=os.environ
                | {"HF_HUB_OFFLINE": "1"}
                | (altered_environment(altered) if altered else {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def output(self):
        return self._output.read_text()

    def _exit_status_of_start(self):
        wait_for(lambda: "keys  " in self.output() or self.process.poll() is not None)
        return self.process.poll()

    def wait_until_ready(self):
        assert self._exit_status_of_start() is None, self.output()
        return self

    def failure(self):
        assert self._exit_status_of_start() == 1, self.output()
        assert "Traceback" not in self.output()
        assert self.processes() == []
        return self.output()

    def stop(self, number=signal.SIGTERM):
        """Ctrl-C goes to the whole process group, and other signals to one process."""
        if self.process.poll() is None:
            (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        return self.process.wait(60)

    def processes(self):
        """All that it started, orphans too. One may end at once, so its name is in `info`."""
        return [
            process
            for process in psutil.process_iter(["cwd", "name"])
            if process.info["cwd"] == str(self.folder)
        ]

    def client(self, protocol="rest", **options):
        url = self.url if protocol == "rest" else f"grpc://{self.grpc_address}"
        return rollserve.Client(url, **{"retry_seconds": 0} | options)

    def http(self, key="admin_key"):
        headers = {"Authorization": f"Bearer {keys.find(key)}"} if key else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def status(self):
        with self.client() as client:
            return client.status()

    def generated(self):
        """A dead replica leaves the status after ten seconds, but its tokens stay counted here."""
        self._generated |= {each.id: each.generated_tokens for each in self.status().replicas}
        return sum(self._generated.values())

    def metrics(self):
        with self.http("api_key") as http:
            return http.get("/metrics").text

    def series(self):
        families = text_string_to_metric_families(self.metrics())
        return [each for family in families for each in family.samples]

    def totals(self):
        found = Counter()
        for each in self.series():
            found[each.name] += each.value
        return found

    def first_tokens(self):
        """How many rollouts have had a token at their ingress, where an abort finds it."""
        return self.totals()["rollserve_first_token_seconds_count"]

    @contextmanager
    def slowed(self):
        """For acting on running samples. A tiny model may end them between two status reports."""
        assert self._altered == "slowable"
        (self.folder / "slow").touch()
        try:
            yield
        finally:
            (self.folder / "slow").unlink()

    def openai(self):
        return openai_client(self.url, keys.find("api_key"))

    def log(self):
        return Path(os.environ["XDG_STATE_HOME"], f"rollserve/serve-{self.port}.jsonl").read_text()

    def kill(self):
        """As a power cut would. What it then cannot clean up is removed."""
        processes = self.processes()
        files = {
            Path(process.environ()["TMPDIR"])
            for process in processes
            if "raylet" in process.info["name"]
        }
        # A semaphore is mapped under a name that it no longer has, so they are known by inode.
        maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
        shared = {int(line.split()[4]) for line in maps.splitlines() if " /dev/shm/" in line}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        wait_for(lambda: self.process.poll() is not None and not self.processes())
        for folder in files:
            shutil.rmtree(folder)
        for path in Path("/dev/shm").iterdir():
            if path.stat().st_ino in shared:
                path.unlink()

    def wait_until_idle(self):
        """Replicas report once a second, so idle must last longer than that."""
        quiet_since = time.monotonic()

        def idle():
            nonlocal quiet_since
            status = self.status()
            if status.running_rollouts or any(each.running_samples for each in status.replicas):
                quiet_since = time.monotonic()
            return time.monotonic() - quiet_since > 1.6 and status

        return wait_for(idle)


@contextmanager
def relay(service, allowed, *flags):
    """A real `rollserve relay`. Gives its URL."""
    port = free_port()
    command = [COMMAND, "relay", "--url", service.url, "--port", port, "--allow", allowed, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Relaying" in (line := process.stderr.readline()), line
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            print(process.stderr.read())
    assert process.returncode == 0


def push_sharded(service, *arguments):
    """Two ranks push the models of seeds 1 and 2."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}", "-m", "tests.support.sharded_trainer"]
    subprocess.run(
        [sys.executable, *launcher, service.url, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
