"""Stands in for the kubelet and for DNS. It needs root, in a network namespace of its own.

A pod is a network namespace on a bridge. A container has its own processes and mounts, and this
machine's Python as its image. Limits on resources and NetworkPolicies are not enforced.
"""

import base64
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import httpx
import psutil

BRIDGE = "10.244.0.1"
_SYSTEM = ("/bin", "/dev", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr")
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def shell(command):
    subprocess.run(["bash", "-ec", command], check=True)


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def background(work, *arguments):
    (thread := threading.Thread(target=work, args=arguments, daemon=True)).start()
    return thread


class Kubelet:
    """`images` has each image's variables, and `shown` the folders that pods see."""

    def __init__(self, kubernetes, images, shown):
        self.api, self.folder, self.images = kubernetes, kubernetes.folder, images
        self.shown = [*filter(os.path.exists, _SYSTEM), sys.base_prefix, sys.prefix, *shown]
        self.pods, self.pull_seconds, self.stopped = {}, [], False
        self._addresses = itertools.count(10)
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n")
        shell(
            f"mount --bind {self.folder}/hosts /etc/hosts; mount --bind /dev/null /etc/resolv.conf"
        )
        background(self._run)

    def _run(self):
        while not self.stopped:
            with suppress(httpx.TransportError):
                found = {each["metadata"]["uid"]: each for each in self.list("/api/v1/pods")}
                for uid, pod in found.items():
                    if uid not in self.pods and pod["spec"].get("nodeName"):
                        self.pods[uid] = Pod(self, pod, next(self._addresses))
                for uid, pod in self.pods.items():
                    if "deletionTimestamp" in found.get(uid, {}).get(
                        "metadata", ["deletionTimestamp"]
                    ):
                        pod.deleted.set()
                self._write_hosts()
            time.sleep(1)

    def list(self, path):
        return self.api.http.get(path).json()["items"] or []

    def _write_hosts(self):
        lines = ["127.0.0.1 localhost", *(f"{p.ip} {p.name}" for p in self.pods.values())]
        slices = self.list("/apis/discovery.k8s.io/v1/endpointslices")
        for service in self.list("/api/v1/services"):
            name, addresses = service["metadata"]["name"], [service["spec"]["clusterIP"]]
            if addresses == ["None"]:
                own = (
                    s
                    for s in slices
                    if s["metadata"]["labels"]["kubernetes.io/service-name"] == name
                )
                addresses = [each["addresses"][0] for s in own for each in s["endpoints"] or []]
            full = f"{name}.{service['metadata']['namespace']}.svc"
            lines += (f"{each} {name} {full} {full}.cluster.local" for each in addresses)
        with (self.folder / "hosts").open("r+") as file:  # Pods have this very file mounted.
            file.write("\n".join(lines).ljust(16_384) + "\n")


class Pod:
    def __init__(self, kubelet, pod, number):
        self.kubelet, self.pod, self.spec = kubelet, pod, pod["spec"]
        self.name, self.labels = pod["metadata"]["name"], pod["metadata"].get("labels", {})
        self.namespace = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.ip, self.network = f"10.244.0.{number}", f"pod{number}"
        self.folder = kubelet.folder / "pods" / self.name
        self.user = self.spec["securityContext"].get("runAsUser", 12345)
        self.deleted, self.containers, self._reported = threading.Event(), {}, None
        self.thread = background(self._live)

    def get(self, kind, name):
        return self.kubelet.api.http.get(f"{self.namespace}/{kind}/{name}").json()

    def warn(self, message):
        about = {key: self.pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {"type": "Warning", "message": message, "lastTimestamp": now()}
        event |= {"metadata": {"generateName": "probe-"}, "involvedObject": about | {"kind": "Pod"}}
        self.kubelet.api.http.post(f"{self.namespace}/events", json=event)

    def _live(self):
        try:
            self._connect()
            self._run()
        except Exception:
            traceback.print_exc()
        self.deleted.wait()
        grace = self.spec["terminationGracePeriodSeconds"]
        for thread in [background(each.stop, grace) for each in self.containers.values()]:
            thread.join()
        shell(f"ip link del {self.network}; ip netns del {self.network}")
        with suppress(httpx.TransportError):
            options = {
                "gracePeriodSeconds": 0,
                "preconditions": {"uid": self.pod["metadata"]["uid"]},
            }
            self.kubelet.api.http.request(
                "DELETE", f"{self.namespace}/pods/{self.name}", json=options
            )

    def _connect(self):
        it = self.network
        shell(
            f"ip netns add {it}; ip link add {it} type veth peer name eth0 netns {it};"
            f"ip link set {it} master pods up; ip -n {it} addr add {self.ip}/24 dev eth0;"
            f"ip -n {it} link set eth0 up; ip -n {it} link set lo up;"
            f"ip -n {it} route add default via {BRIDGE}"
        )

    def _run(self):
        self._report("Pending", [])
        slow = self.labels.get("ray.io/group") == "gpu" and self.kubelet.pull_seconds
        if self.deleted.wait(self.kubelet.pull_seconds.pop() if slow else 0):
            return None
        for spec in self.spec.get("initContainers", []):
            self.containers = {spec["name"]: (first := Container(self, spec))}
            while first.process.poll() is None:
                if self.deleted.wait(0.5):
                    return None
            if first.process.returncode:
                return self._report("Failed", [])
        self.containers = {each["name"]: Container(self, each) for each in self.spec["containers"]}
        while not self.deleted.wait(0.5):
            codes = [each.process.poll() for each in self.containers.values()]
            phase = "Running" if None in codes else "Failed" if any(codes) else "Succeeded"
            self._report(phase, [each.status() for each in self.containers.values()])
        return None

    def _report(self, phase, containers):
        ready = str(bool(containers) and all(each["ready"] for each in containers))
        status = {"phase": phase, "podIP": self.ip, "podIPs": [{"ip": self.ip}], "hostIP": BRIDGE}
        status["conditions"] = [{"type": "Ready", "status": ready}]
        if (status := status | {"containerStatuses": containers}) != self._reported:
            with suppress(AssertionError):  # It has just been deleted.
                self.kubelet.api.set_status(f"{self.namespace}/pods/{self.name}", status)
            self._reported = status

    def volume(self, name):
        (spec,) = (each for each in self.spec["volumes"] if each["name"] == name)
        if claim := spec.get("persistentVolumeClaim"):
            volume = self.get("persistentvolumeclaims", claim["claimName"])["spec"]["volumeName"]
            return self._made(self.kubelet.folder / "volumes" / volume)
        files = self.data("configmaps", spec["configMap"]) if "configMap" in spec else {}
        if secret := spec.get("secret"):
            data = self.data("secrets", secret | {"name": secret["secretName"]})
            files = {key: base64.b64decode(value).decode() for key, value in data.items()}
        return self._made(self.folder / "volumes" / name, files)

    def data(self, kind, source):
        found = self.get(kind, source["name"])
        return found.get("data", {}) if source.get("optional") else found["data"]

    def account(self):
        path = f"{self.namespace}/serviceaccounts/{self.spec['serviceAccountName']}/token"
        reply = self.kubelet.api.http.post(path, json={"spec": {"expirationSeconds": 86_400}})
        files = {
            "token": reply.json()["status"]["token"],
            "ca.crt": self.kubelet.api.authority.read_text(),
        }
        return self._made(self.folder / "account", files)

    @staticmethod
    def _made(folder, files=None):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        for name, text in (files or {}).items():
            (folder / name).write_text(text)
        return folder


class Container:
    """Only `restartPolicy: Never` is known, which KubeRay gives every pod."""

    def __init__(self, pod, spec):
        assert pod.spec["restartPolicy"] == "Never"
        self._pod, self._spec, self._ready = pod, spec, "readinessProbe" not in spec
        self._environment = self._variables()
        self._as_user = ["setpriv", f"--reuid={pod.user}", f"--regid={pod.user}", "--clear-groups"]
        (root := pod.folder / spec["name"]).mkdir(parents=True)
        mounts = {folder: folder for folder in pod.kubelet.shown}
        mounts |= {
            each["mountPath"]: pod.volume(each["name"]) / each.get("subPath", "")
            for each in spec.get("volumeMounts", [])
        }
        if pod.spec.get("automountServiceAccountToken", True):
            mounts[_ACCOUNT] = pod.account()
        script = [
            f"cd {root}; mkdir -m 1777 tmp proc home; echo {{}} > home/ray_bootstrap_config.yaml"
        ]
        for to, source in sorted(mounts.items()):
            make = "touch" if Path(source).is_file() else "mkdir -p"
            script.append(f"{make} .{to}; mount --rbind {source} .{to}")
        script += [f"mount -t proc proc proc; hostname {pod.name}"]
        command = [self._expand(each) for each in [*spec["command"], *spec.get("args", [])]]
        script += [shlex.join(["exec", "chroot", ".", *self._as_user, *command])]
        self.log = pod.folder / f"{spec['name']}.log"
        with self.log.open("a") as log:
            self.log.chmod(0o666)
            apart = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
            self.process = subprocess.Popen(
                ["ip", "netns", "exec", pod.network, *apart, "bash", "-ec", "\n".join(script)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        background(self._watch)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal(self, number):
        with suppress(psutil.NoSuchProcess, IndexError):
            psutil.Process(self.process.pid).children()[0].send_signal(number)

    def stop(self, grace):
        deadline = time.monotonic() + grace
        if self.process.poll() is None and (hook := self._spec.get("lifecycle", {}).get("preStop")):
            self._exec(hook["exec"]["command"], grace)
        self.signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(2, deadline - time.monotonic()))
        self.signal(signal.SIGKILL)
        self.process.wait()

    def status(self):
        code = self.process.poll()
        ended = {"exitCode": 128 - code if code and code < 0 else code, "reason": "Error"}
        state = {"running": {}} if code is None else {"terminated": ended}
        named = {"name": self._spec["name"], "image": self._spec["image"], "imageID": ""}
        return named | {"ready": self._ready and code is None, "restartCount": 0, "state": state}

    def _variables(self):
        pod, (host, _, port) = self._pod, self._pod.kubelet.api.url[8:].partition(":")
        self._environment = variables = {"HOME": "/home", "USER": "rollserve"}
        variables["GRPC_DNS_RESOLVER"] = "native"
        variables |= {"PATH": f"{sys.prefix}/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        variables |= {
            "KUBERNETES_SERVICE_HOST": host,
            "KUBERNETES_SERVICE_PORT_HTTPS": port,
        }
        variables |= pod.kubelet.images[self._spec["image"]]
        for each in self._spec.get("env", []):
            match each.get("valueFrom"):
                case {"secretKeyRef": {"key": key} as source}:
                    value = base64.b64decode(pod.data("secrets", source).get(key, "")).decode()
                case {"fieldRef": {"fieldPath": path}}:
                    value = pod.pod | {"status": {"podIP": pod.ip}}
                    for label, field in re.findall(r"'(.*)'|(\w+)", path):
                        value = value.get(label or field, "")
                case _:
                    value = self._expand(each.get("value", ""))
            variables[each["name"]] = value
        return variables

    def _expand(self, text):
        def value(found):
            return self._environment.get(found[1], found[0]) if found[1] else "$"

        return re.sub(r"\$\$|\$\((\w+)\)", value, text)

    def _exec(self, command, seconds):
        """What it printed, if it failed."""
        try:
            first = psutil.Process(self.process.pid).children()[0].pid
            inside = ["nsenter", f"--target={first}", "--all", "--root", "--wd", *self._as_user]
            options = {"env": self._environment, "capture_output": True, "text": True}
            done = subprocess.run([*inside, *command], timeout=seconds, **options)
        except (IndexError, psutil.NoSuchProcess, subprocess.TimeoutExpired) as error:
            return repr(error)
        return done.returncode and (done.stdout + done.stderr or "it failed")

    def _probe(self, kind):
        """Yields whether it passed, each time that it does or has failed often enough."""
        probe, failures = self._spec[f"{kind}Probe"], 0
        command = probe.get("exec", {}).get("command") or [
            *("wget", "-q", "-O-", "--tries=1"),
            "http://localhost:{port}{path}".format(**probe["httpGet"]),
        ]
        time.sleep(probe.get("initialDelaySeconds", 0))
        while self.process.poll() is None and not self._pod.deleted.is_set():
            failure = self._exec(command, probe["timeoutSeconds"])
            if failures := (failures + 1) * bool(failure):
                self._pod.warn(f"{kind.title()} probe failed: {failure.strip()}")
            if not failures or failures >= probe["failureThreshold"]:
                yield not failures
            time.sleep(probe["periodSeconds"])

    def _watch(self):
        def readiness():
            for passed in self._probe("readiness"):
                self._ready = passed

        started = "startupProbe" not in self._spec or next(self._probe("startup"), True)
        if started and "readinessProbe" in self._spec:
            background(readiness)
        if not started or ("livenessProbe" in self._spec and not all(self._probe("liveness"))):
            self.stop(self._pod.spec["terminationGracePeriodSeconds"])
