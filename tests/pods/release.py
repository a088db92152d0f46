"""A release in a namespace of its own, as its users see it."""

import base64
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import rollserve
from rollserve.kube import release, status
from tests.pods import node
from tests.support.chart import CHART, EXAMPLES, helm
from tests.support.service import wait_for

ASSIGNED = 1_000_680_000
IMAGE = f"localhost/rollserve:{EXAMPLES['cpu']['image']['tag']}"
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
SHOWN = {"name": "shown", "mountPath": "/shown"}
# Two clusters must fit on two cores.
_SMALL = {"requests": {"cpu": "100m", "memory": "1Gi"}}


class Pod:
    def __init__(self, found):
        self.found, self.name = found, found["metadata"]["name"]
        self.path = f"/api/v1/namespaces/{found['metadata']['namespace']}/pods/{self.name}"

    def __eq__(self, other):
        return self.name == other.name

    def processes(self, container="ray"):
        """The oldest first."""
        statuses = self.found["status"]["containerStatuses"]
        (own,) = (
            each["containerID"].split("/")[-1] for each in statuses if each["name"] == container
        )
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                found += [process] * (own in Path(f"/proc/{process.pid}/cgroup").read_text())
        return sorted(found, key=psutil.Process.create_time)

    def log(self, container="ray"):
        logs = Path("/var/log/pods").glob(f"*_{self.found['metadata']['uid']}/{container}/*.log")
        return "".join(each.read_text() for each in logs)


class Release:
    def __init__(self, kubernetes, shown, assigns_users):
        self.api, self.namespace = kubernetes, f"t{uuid.uuid4().hex[:6]}"
        self.values = {
            "model": "/shown/model",
            "image": EXAMPLES["cpu"]["image"] | {"repository": "localhost/rollserve"},
            "longestRolloutSeconds": 600,
            "scaleDownIdleSeconds": 10,
            "ray": {"autoscaler": {"resources": _SMALL}},
            "volumes": [{"name": "shown", "persistentVolumeClaim": {"claimName": "shown"}}],
            "volumeMounts": [SHOWN],
            "compileCache": {"existingClaim": "compiled"},
            "rbac": {"trainers": [{"kind": "ServiceAccount", "name": "default"}]},
        } | {role: {"resources": _SMALL} for role in ("head", "worker", "ingressPods")}
        self.values["rbac"]["trainers"][0]["namespace"] = self.namespace
        if assigns_users:
            self.values["runAsUser"] = None
        labels = {"pod-security.kubernetes.io/enforce": "restricted", "assigns": str(assigns_users)}
        self._create("Namespace", self.namespace, labels=labels)
        # Unlike a hostPath, a local volume is root's until the kubelet gives it to the pod's group.
        (store := self.api.folder / self.namespace).mkdir()
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.NAME]}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
        self._add_volume("rollserve-store", local={"path": str(store)}, nodeAffinity=affinity)
        claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        (compiled := self.api.folder / f"{self.namespace}-compiled").mkdir()
        self._add_volume("compiled", local={"path": str(compiled)}, nodeAffinity=affinity)
        self._add_volume("shown", hostPath={"path": str(shown)})
        for name in ("compiled", "shown"):
            self._create("PersistentVolumeClaim", name, {"spec": claim})

    def _create(self, kind, name, rest=(), **metadata):
        made = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}
        self.api.create(made | dict(rest), self.namespace)

    def _add_volume(self, claim, **spec):
        spec |= {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"]}
        spec["claimRef"] = {"namespace": self.namespace, "name": claim}
        self._create("PersistentVolume", f"{self.namespace}-{claim}", {"spec": spec})

    def helm(self, verb, *flags):
        return helm(verb, "rollserve", "--namespace", self.namespace, *flags)

    def deploy(self, **changes):
        self.values |= changes
        flags = "--install", "--namespace", self.namespace
        helm("upgrade", "rollserve", CHART, *flags, values=self.values)

    def status(self):
        return status.read_status(release.Release(f"{self.namespace}/rollserve"))

    def wait(self, what, condition, seconds=600):
        began = time.monotonic()
        try:
            found = wait_for(condition, seconds, pause=2)
        except AssertionError:
            raise AssertionError(f"never: {what}; see {self.api.folder}\n{self.status()}") from None
        print(f"\n{time.monotonic() - began:4.0f} s: {what}", end="", flush=True)
        return found

    def wait_until_ready(self):
        self.wait("it is ready", lambda: self.status().ready)
        self.wait("the Service answers", self.answers)

    def answers(self):
        try:
            with self.client(retry_seconds=0) as client:
                return client.status()
        except rollserve.UnavailableError:
            return None

    def service(self):
        return self.api.items("v1", "Service", self.namespace)["rollserve-serve-svc"]

    def cluster(self):
        """The one that the Service points at."""
        return self.service()["spec"].get("selector", {}).get("ray.io/cluster")

    def all_pods(self):
        return self.api.items("v1", "Pod", self.namespace)

    def pods(self, role):
        """Those of the cluster that serves, or of the only one."""
        wanted = {"app.kubernetes.io/component": role}
        if cluster := self.cluster():
            wanted["ray.io/cluster"] = cluster
        return [
            Pod(each)
            for each in self.all_pods().values()
            if wanted.items() <= each["metadata"].get("labels", {}).items()
            and "deletionTimestamp" not in each["metadata"]
        ]

    def replicas(self):
        return [each for each in self.answers().replicas if each.state == "ready"]

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        assert self.api.http.post(f"{pod.path}/eviction", json=eviction).is_success

    def wait_for_another_head(self, old):
        self.wait("there is a new head", lambda: self.pods("head") not in ([], [old]))
        self.wait_until_ready()

    def key(self):
        keys = self.api.items("v1", "Secret", self.namespace)["rollserve-keys"]["data"]
        return base64.b64decode(keys["admin-key"]).decode()

    def client(self, protocol="rest", **options):
        host = f"rollserve-serve-svc.{self.namespace}.svc"
        url = f"http://{host}:8000" if protocol == "rest" else f"grpc://{host}:9000"
        return rollserve.Client(url, **{"admin_key": self.key()} | options)

    def run_trainers_job(self):
        command = ["python", "-m", "tests.pods.trainer", f"{self.namespace}/rollserve"]
        container = {"name": "trainer", "image": IMAGE, "command": command, "volumeMounts": [SHOWN]}
        container |= {"workingDir": "/shown", "securityContext": RESTRICTED}
        pod = {
            "containers": [container],
            "volumes": self.values["volumes"],
            "restartPolicy": "Never",
        }
        pod["securityContext"] = {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        labels = {"app.kubernetes.io/component": "trainer"}
        spec = {"backoffLimit": 0, "template": {"metadata": {"labels": labels}, "spec": pod}}
        self._create("Job", "trainer", {"apiVersion": "batch/v1", "spec": spec})

        def ended():
            for name, each in self.all_pods().items():
                if name.startswith("trainer") and each["status"]["phase"] in (
                    "Succeeded",
                    "Failed",
                ):
                    return Pod(each)
            return None

        done = self.wait("the trainer has ended", ended)
        assert done.found["status"]["phase"] == "Succeeded", done.log("trainer")

    @contextmanager
    def training(self, step):
        """A trainer on each protocol, with one client for good. Gives when each step ended."""
        done, steps = threading.Event(), {"rest": [], "grpc": []}

        def train(protocol):
            with self.client(protocol) as client:
                while not done.is_set():
                    step(client, f"{protocol}-{self.namespace}")
                    steps[protocol].append((time.monotonic(), client.status().replicas))

        with ThreadPoolExecutor(2) as pool:
            trainers = [pool.submit(train, protocol) for protocol in steps]
            try:
                yield steps
            finally:
                done.set()
                for each in trainers:
                    each.result()

    def replace_cluster(self, step, **changes):
        """Upgrades under two trainers. Gives how long after the switch each had moved."""
        old, address = self.cluster(), self.pods("gpu")[0].found["status"]["podIP"]
        with self.training(step) as steps:
            self.deploy(**changes)
            self.wait("traffic has switched", lambda: self.cluster() != old, 900)
            switched = time.monotonic()

            def moved():
                on_old = [
                    at
                    for each in steps.values()
                    for at, seen in each
                    if f"'{address}'" in str(seen)
                ]
                since = max(switched, max(on_old))
                return all(each[-1][0] > since + 15 for each in steps.values()) and since

            return self.wait("the trainers have moved", moved, 900) - switched

    def uninstall(self):
        self.helm("uninstall")

        def left():
            return [
                name
                for name in self.all_pods()
                if not name.startswith(("rollserve-test", "trainer"))
            ]

        self.wait("no pod is left", lambda: not left(), 90)
