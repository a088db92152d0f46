"""A release in a namespace of its own, as its users see it."""

import base64
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import rollserve
from rollserve.kube import release, status
from tests.support.chart import CHART, helm
from tests.support.service import wait_for


class Release:
    def __init__(self, kubelet, model):
        self.kubelet, self.api, self.namespace = kubelet, kubelet.api, f"t{uuid.uuid4().hex[:6]}"
        self.values = {
            "model": str(model),
            "longestRolloutSeconds": 600,
            "scaleDownIdleSeconds": 10,
        }
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.namespace, "labels": labels}
        self.api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        volume = {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"]}
        volume["hostPath"] = {"path": "/unused"}
        self.api.create(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume}
        )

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
            raise AssertionError(
                f"never: {what}; see {self.kubelet.folder}\n{self.status()}"
            ) from None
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

    def pods(self, role):
        return [
            pod
            for pod in list(self.kubelet.pods.values())
            if pod.namespace.endswith(self.namespace)
            and not pod.deleted.is_set()
            and pod.labels.get("app.kubernetes.io/component") == role
            and pod.labels["ray.io/cluster"] == self.cluster()
        ]

    def client(self, protocol="rest", **options):
        host = f"rollserve-serve-svc.{self.namespace}.svc"
        key = self.api.items("v1", "Secret", self.namespace)["rollserve-keys"]["data"]["admin-key"]
        url = f"http://{host}:8000" if protocol == "rest" else f"grpc://{host}:9000"
        return rollserve.Client(url, admin_key=base64.b64decode(key).decode(), **options)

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
        old, (worker, *_) = self.cluster(), self.pods("gpu")
        with self.training(step) as steps:
            self.deploy(**changes)
            self.wait("traffic has switched", lambda: self.cluster() != old, 900)
            switched = time.monotonic()

            def moved():
                on_old = [
                    at for each in steps.values() for at, seen in each if worker.ip in str(seen)
                ]
                since = max(switched, *on_old)
                return all(each[-1][0] > since + 15 for each in steps.values()) and since

            return self.wait("the trainers have moved", moved, 900) - switched

    def uninstall(self):
        self.helm("uninstall")

        def left():
            return self.api.items("v1", "Pod", self.namespace).keys() - {"rollserve-test"}

        self.wait("no pod is left", lambda: not left(), 60)
