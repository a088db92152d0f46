"""A real etcd and kube-apiserver, with KubeRay's CRDs."""

import json
import os
import secrets
import ssl
from contextlib import contextmanager, suppress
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
_WITHOUT_CONTROLLERS = """
    --endpoint-reconciler-type=none
    --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition
"""


class Kubernetes:
    def __init__(self, folder, host):
        self.folder, self.url = folder, f"https://{host}:{free_port()}"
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


@contextmanager
def api_server(folder, crds, host="127.0.0.1", flags=_WITHOUT_CONTROLLERS):
    paths = [Path(os.environ.get("KUBERAY_CRDS", "unset")) / f"ray.io_{each}.yaml" for each in crds]
    if missing := [path.name for path in paths if not path.is_file()]:
        pytest.skip(f"set KUBERAY_CRDS to a folder with KubeRay's {' and '.join(missing)}")
    made = Kubernetes(folder, host)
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
        --etcd-servers={clients} --bind-address={host} --advertise-address={host}
        --secure-port={made.url.rpartition(":")[2]} --cert-dir=certs --token-auth-file=tokens
        --service-cluster-ip-range=10.96.0.0/24 {flags}
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer={made.url} --authorization-mode=RBAC
    """.split()
    with (
        programs.running(folder / "etcd.log", "etcd", *etcd, cwd=folder),
        programs.running(folder / "server.log", "kube-apiserver", *server, cwd=folder),
        pytest.MonkeyPatch.context() as patch,
    ):
        wait_for(made.connect)
        for path in paths:
            made.create(yaml.load(path.read_text(), yaml.CSafeLoader))
        wait_for(lambda: all(made.http.get(f"/apis/ray.io/v1/{each}").is_success for each in crds))
        patch.setenv("KUBECONFIG", made.config("admin"))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield made
