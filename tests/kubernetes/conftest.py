"""A real API server on loopback. Nothing runs pods."""

import uuid

import pytest

from tests.support.kubernetes import api_server
from tests.support.service import wait_for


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
    with api_server(tmp_path_factory.mktemp("kubernetes"), ["rayservices"]) as made:
        for kind in ("PodMonitor", "PrometheusRule"):
            made.create(monitoring_crd(kind))
        wait_for(lambda: made.http.get("/apis/monitoring.coreos.com/v1/prometheusrules").is_success)
        yield made


@pytest.fixture
def namespace(kubernetes):
    """One that admits only restricted pods."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    metadata = {"name": f"test-{uuid.uuid4().hex[:8]}", "labels": labels}
    kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    return metadata["name"]
