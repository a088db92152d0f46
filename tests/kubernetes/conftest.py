"""A real etcd and kube-apiserver on loopback, with KubeRay's CRDs. Nothing runs pods."""

import json
import os
import secrets
import ssl
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import programs
from tests.support.ports import free_port
from tests.support.service import wait_for

USERS = {"admin": "system:masters", "viewer": "", "trainer": "", "doctor": "", "nobody": ""}


class Kubernetes:
    def __init__(self, folder):
        self.folder, self.url = folder, f"https://127.0.0.1:{free_port()}"
        self.tokens = {user: secrets.token_hex() for user in USERS}
        self.authority = folder / "certs/apiserver.crt"

    def connect(self):
        with suppress(OSError, httpx.TransportError):
            self.http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self.tokens['admin']}"},
                verify=ssl.create_default_context(cafile=self.authority),
                trust_env=False,
                timeout=60,
            )
            return self.http.get("/readyz").is_success

    def config(self, user):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (path := self.folder / f"{user}.json").write_text(json.dumps(config))
        return str(path)

    def path(self, version, kind, namespace=None):
        root = f"/apis/{version}" if "/" in version else "/api/v1"
        resources = self.http.get(root).json()["resources"]
        resource = next(each for each in resources if each["kind"] == kind)
        return root + f"/namespaces/{namespace}" * resource["namespaced"] + f"/{resource['name']}"

    def create(self, made, namespace=None, status=None, **query):
        path = self.path(made["apiVersion"], made["kind"], namespace)
        reply = self.http.post(path, json=made, params={"fieldValidation": "Strict", **query})
        assert reply.is_success, reply.text
        if status is not None:
            self.set_status(f"{path}/{made['metadata']['name']}", status)
        return reply.json()

    def set_status(self, path, status):
        patch = {"Content-Type": "application/merge-patch+json"}
        reply = self.http.patch(f"{path}/status", json={"status": status}, headers=patch)
        assert reply.is_success, reply.text

    def items(self, version, kind, namespace=None):
        listed = self.http.get(self.path(version, kind, namespace)).json()["items"]
        return {each["metadata"]["name"]: each for each in listed}


def monitoring_crd(kind):
    plural, anything = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object", **anything}}}],
        },
    }


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    crd = Path(os.environ.get("KUBERAY_CRDS", "unset")) / "ray.io_rayservices.yaml"
    if not crd.is_file():
        pytest.skip("set KUBERAY_CRDS to a folder with KubeRay's ray.io_rayservices.yaml")
    made = Kubernetes(folder := tmp_path_factory.mktemp("kubernetes"))
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "key").write_bytes(key)
    lines = [f"{made.tokens[user]},{user},{user},{group}\n" for user, group in USERS.items()]
    (folder / "tokens").write_text("".join(lines))
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [f"--{name}-client-urls={clients}" for name in ("listen", "advertise")]
    etcd += [f"--listen-peer-urls={peers}", "--data-dir=etcd", "--unsafe-no-fsync"]
    server = f"""
        --etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={made.url.rpartition(":")[2]} --cert-dir=certs --token-auth-file=tokens
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer={made.url} --authorization-mode=RBAC
        --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition
    """.split()
    with (
        programs.running(folder / "etcd.log", "etcd", *etcd, cwd=folder),
        programs.running(folder / "server.log", "kube-apiserver", *server, cwd=folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        wait_for(made.connect)
        for kind in ("PodMonitor", "PrometheusRule"):
            made.create(monitoring_crd(kind))
        made.create(yaml.load(crd.read_text(), yaml.CSafeLoader))
        wait_for(lambda: made.http.get("/apis/ray.io/v1/rayservices").is_success)
        patch.setenv("KUBECONFIG", made.config("admin"))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield made


@pytest.fixture
def namespace(kubernetes):
    """One that admits only restricted pods."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": f"test-{uuid.uuid4().hex[:8]}", "labels": labels}
    kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return metadata["name"]
