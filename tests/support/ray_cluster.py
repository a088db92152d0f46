"""A local Ray of several nodes, set up from the rendered chart as KubeRay's operator would."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

import rollserve
from rollserve.fleet.local import private_environment
from tests.support import chart
from tests.support.ports import free_port
from tests.support.service import wait_for

RAY = Path(sys.executable).with_name("ray")
# The variable that keeps Ray's processes on loopback also makes `ray start` refuse a second node.
_RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda address=None: "127.0.0.1"
main()
"""


class RayCluster:
    """The pods' paths move into a folder, one proxy listens on loopback, and GPUs are pretended."""

    def __init__(self, application=None, **values):
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.values = values | {"port": free_port(), "grpcPort": free_port()}
        self.url = f"http://127.0.0.1:{self.values['port']}"
        self.nodes, self._killed = [], set()
        self._application = application
        self._rendered = chart.render(**self.values)
        self._private = private_environment(self.folder)
        self.keys = chart.built_in_keys(self._rendered)
        for name, key in self.keys.items():
            (self.folder / name).write_text(key)
        self._address, self._dashboard = f"127.0.0.1:{free_port()}", free_port()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in range(len(self.nodes)):
            self.kill_node(node)
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self, group):
        moved = {"ROLLSERVE_STORE": "store", "ROLLSERVE_LOG_FILE": "log", "HF_HOME": "models"}
        moved |= {"VLLM_CACHE_ROOT": "compiled", "TRITON_CACHE_DIR": "compiled"}
        moved |= {
            "ROLLSERVE_ENGINE_LOG_FILE": "engine-log",
            "FLASHINFER_WORKSPACE_BASE": "compiled",
        }
        moved |= {"ROLLSERVE_API_KEY_FILE": "api-key", "ROLLSERVE_ADMIN_KEY_FILE": "admin-key"}
        return (
            self._private
            | chart.environment(self._rendered, group)
            | {"HOME": self._private["HOME"]}
            | {name: str(self.folder / place) for name, place in moved.items()}
            | {"PYTHONPATH": str(chart.ROOT), "RAY_ADDRESS": self._address, "HF_HUB_OFFLINE": "1"}
            | {"PATH": os.pathsep.join([str(RAY.parent), os.environ["PATH"]])}
        )

    def add_node(self, group):
        """Every process of a node inherits its folder, and is found by it."""
        flags = dict(chart.groups(chart.service_spec(self._rendered))[group]["rayStartParams"])
        flags |= {"object-store-memory": 2**29, "node-name": f"node-{len(self.nodes)}"}
        flags |= {"dashboard-agent-listen-port": 0, "min-worker-port": 0, "max-worker-port": 0}
        command = f"python -c {shlex.quote(_RAY_ON_LOOPBACK)} start --block"
        if group == "head":
            command += " --head"
            flags |= {"port": self._address.partition(":")[2], "dashboard-port": self._dashboard}
            flags |= {"temp-dir": self.folder, "ray-client-server-port": free_port()}
        else:
            flags["address"] = self._address
        (folder := self.folder / f"node-{len(self.nodes)}").mkdir()
        command += "".join(f" --{name}={value}" for name, value in flags.items())
        with (folder / "output").open("w") as output:
            options = {"stdout": output, "stderr": output, "start_new_session": True}
            node = subprocess.Popen(
                ["bash", "-c", command], env=self.environment(group), cwd=folder, **options
            )
        self.nodes.append(node)
        # Nodes that start at once would take the same sockets.
        wait_for(lambda: "--block" in (folder / "output").read_text() or node.poll(), 120)
        assert node.poll() is None, (folder / "output").read_text()
        return len(self.nodes) - 1

    def node_of(self, pid):
        return int(psutil.Process(pid).cwd().rpartition("-")[2])

    def kill_node(self, node):
        self._killed.add(self.nodes[node])
        folder = str(self.folder / f"node-{node}")
        while found := [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == folder]:
            for process in found:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.nodes[node].wait()

    def end_pod(self, node):
        """As the kubelet would. The nodes share an address here, so the hook is told the name."""
        pod = chart.groups(chart.service_spec(self._rendered))["gpu"]["template"]["spec"]
        hook = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run([*hook, f"node-{node}"], env=self.environment("gpu"), check=True, timeout=60)
        self.kill_node(node)

    def submit(self, **changes):
        self.values |= changes
        config = yaml.safe_load(chart.service_spec(chart.render(**self.values))["serveConfigV2"])
        config["http_options"]["host"], config["proxy_location"] = "127.0.0.1", "HeadOnly"
        if self._application is not None:
            config["applications"][0]["import_path"] = self._application
        assert self._ask("PUT", "/api/serve/applications/", json=config) is not None

    def wait_until_running(self):
        def running():
            found = self._ask("GET", "/api/serve/applications/")["applications"]["rollserve"]
            assert found["status"] != "DEPLOY_FAILED", found
            assert all(node.poll() is None for node in {*self.nodes} - self._killed)
            return found["status"] == "RUNNING"

        wait_for(running, pause=1)

    def client(self, protocol="rest", kind=rollserve.Client, **options):
        url = self.url if protocol == "rest" else f"grpc://127.0.0.1:{self.values['grpcPort']}"
        return kind(url, admin_key=self.keys["admin-key"], **{"retry_seconds": 0} | options)

    def log(self):
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]

    def pids(self, part):
        """Of the living processes that have logged as `part`."""
        lines = (self.folder / "log").read_text().splitlines()
        ready = (json.loads(line) for line in lines if '"rollout"' not in line)
        logged = {line["pid"] for line in ready if line["part"] == part}
        return sorted(filter(psutil.pid_exists, logged))

    def memory(self):
        """Resident MiB, by process."""
        found = (each.info for each in psutil.process_iter(["cwd", "name", "pid", "memory_info"]))
        return {
            f"{each['name']} {each['pid']}": each["memory_info"].rss / 2**20
            for each in found
            if (each["cwd"] or "").startswith(f"{self.folder}/")
        }

    def _ask(self, method, path, **options):
        headers = {"Authorization": f"Bearer {self._private['RAY_AUTH_TOKEN']}"}
        url = f"http://127.0.0.1:{self._dashboard}{path}"
        with suppress(httpx.ConnectError):
            reply = httpx.request(
                method, url, headers=headers, timeout=120, trust_env=False, **options
            )
            assert reply.is_success, reply.text
            return reply.json() if reply.content else {}
