"""An installed release: its RayService, its address and its keys."""

import base64
from functools import cached_property
from typing import Literal

from rollserve.core import addresses
from rollserve.errors import BadRequestError, NotFoundError, quote
from rollserve.kube.api import Api, Object, dig

Protocol = Literal["rest", "grpc"]


class Release:
    def __init__(self, name: str, context: str | None = None) -> None:
        """`name` is RELEASE or NAMESPACE/RELEASE."""
        *namespace, self.name = name.strip("/").split("/")
        if len(namespace) > 1 or not all([*namespace, self.name]):
            raise BadRequestError(f"{quote(name)} is neither RELEASE nor NAMESPACE/RELEASE")
        self.api = Api(context)
        self.namespace = namespace[0] if namespace else self.api.namespace

    def get(self, group: str, kind: str, name: str) -> Object | None:
        return self.api.get(group, kind, name, self.namespace)

    @cached_property
    def service(self) -> Object:
        if (found := self.get("ray.io/v1", "rayservices", self.name)) is None:
            raise NotFoundError(
                f"there is no release {self.name!r} in the namespace {self.namespace!r}"
            )
        return found

    def pod_spec(self, group: Literal["head", "gpu"]) -> Object:
        cluster = self.service["spec"]["rayClusterConfig"]
        groups = {each["groupName"]: each for each in cluster.get("workerGroupSpecs", [])}
        return dict((groups | {"head": cluster["headGroupSpec"]})[group]["template"]["spec"])

    def variable(self, name: str) -> str | None:
        variables = self.pod_spec("head")["containers"][0].get("env", [])
        return next((each.get("value") for each in variables if each["name"] == name), None)

    def read_keys(self) -> tuple[str | None, str | None]:
        for volume in self.pod_spec("head")["volumes"]:
            if volume["name"] == "built-in-keys":
                name = volume["secret"]["secretName"]
                return self._secret(name, "api-key"), self._secret(name, "admin-key")
        return None, None

    def url(self, protocol: Protocol) -> str:
        plain, secure, port = (
            ("http", "https", int(self.variable("ROLLSERVE_PORT") or 8000))
            if protocol == "rest"
            else ("grpc", "grpcs", int(self.variable("ROLLSERVE_GRPC_PORT") or 9000))
        )
        service = f"{self.name}-serve-svc"
        if self.api.in_cluster:
            return f"{plain}://{service}.{self.namespace}.svc:{port}"
        ingress = self.get("networking.k8s.io/v1", "ingresses", f"{self.name}-{protocol}")
        if host := dig(ingress, "spec", "rules", 0, "host"):
            return f"{secure}://{host}" if dig(ingress, "spec", "tls") else f"{plain}://{host}:80"
        outside = dig(self.get("v1", "services", service), "status", "loadBalancer", "ingress", 0)
        if host := dig(outside, "hostname") or dig(outside, "ip"):
            return f"{plain}://{addresses.join(host, port)}"
        raise NotFoundError(
            f"the release has no address outside the cluster. Run `kubectl -n {self.namespace} "
            f"port-forward service/{service} {port}`, and then `rollserve kube env "
            f"{self.namespace}/{self.name} --url {plain}://127.0.0.1:{port}`"
        )

    def _secret(self, name: str, key: str) -> str:
        if (value := dig(self.get("v1", "secrets", name), "data", key)) is None:
            raise NotFoundError(f"the Secret {name!r} is missing, or has no key {key!r}")
        return base64.b64decode(value).decode().strip()
