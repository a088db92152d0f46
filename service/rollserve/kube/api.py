"""Reads from the Kubernetes API, as plain data and with our own errors."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote as escape

from rollserve.errors import BadRequestError, UnavailableError, from_wire

Object = dict[str, Any]

_TIMEOUT_SECONDS = 20
_LOG_LINES = 1000
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Api:
    """Uses the kubeconfig file if there is one, and else the pod's service account."""

    def __init__(self, context: str | None = None) -> None:
        try:
            from kubernetes import client, config, dynamic
        except ImportError:
            raise BadRequestError('this needs the kube extra: pip install ".[kube]"') from None
        settings = client.Configuration()
        files = os.environ.get("KUBECONFIG") or "~/.kube/config"
        self.in_cluster = "KUBERNETES_SERVICE_HOST" in os.environ
        try:
            if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
                config.load_kube_config(files, context, settings)
                contexts, current = config.list_kube_config_contexts(files)
                chosen = next((each for each in contexts if each["name"] == context), current)
                self.namespace: str = chosen["context"].get("namespace", "default")
            else:
                config.load_incluster_config(settings)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
        except (config.ConfigException, OSError) as error:
            raise BadRequestError(f"found no Kubernetes cluster in {files}: {error}") from None
        settings.retries = 1
        # Our paths are known, so it need not discover any.
        self._client = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)

    def get(self, group: str, kind: str, name: str, namespace: str | None = None) -> Object | None:
        """`group` is such as `v1` or `ray.io/v1`, and `kind` the plural. None if there is none."""
        found = self._read(f"{_path(group, kind, namespace)}/{escape(name, safe='')}", {})
        return dict(json.loads(found)) if found else None

    def items(
        self, group: str, kind: str, namespace: str | None = None, **query: str
    ) -> list[Object]:
        found = self._read(_path(group, kind, namespace), query)
        return list(json.loads(found)["items"]) if found else []

    def log(self, pod: str, container: str, namespace: str) -> list[bytes]:
        query = {"container": container, "tailLines": str(_LOG_LINES)}
        return (
            self._read(f"{_path('v1', 'pods', namespace)}/{pod}/log", query) or b""
        ).splitlines()

    def _read(self, path: str, query: dict[str, str]) -> bytes | None:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            reply = self._client.request(
                "GET",
                path,
                query_params=list(query.items()),
                serialize=False,
                _request_timeout=_TIMEOUT_SECONDS,
            )
            return bytes(reply.data)
        except ApiException as error:
            if error.status == 404:
                return None
            raise from_wire(f"Kubernetes: {_reason(error)}", status=error.status or 503) from None
        except HTTPError as error:
            raise UnavailableError(f"cannot reach Kubernetes: {error}") from None


def dig(found: Any, *keys: str | int) -> Any:
    """None if any step is missing."""
    try:
        for key in keys:
            found = found[key]
    except (KeyError, IndexError, TypeError):
        return None
    return found


def _path(group: str, kind: str, namespace: str | None) -> str:
    scope = f"/namespaces/{escape(namespace, safe='')}" if namespace else ""
    return f"/{'apis' if '/' in group else 'api'}/{group}{scope}/{kind}"


def _reason(error: Any) -> str:
    try:
        return str(json.loads(error.body)["message"])
    except (KeyError, TypeError, ValueError):
        return str(error.reason)
