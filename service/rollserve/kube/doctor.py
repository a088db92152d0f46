"""Checks that a cluster has what a release needs."""

import re
from typing import Literal

from rollserve.core.schema import Output
from rollserve.errors import ForbiddenError, NotFoundError
from rollserve.kube.api import Object, dig
from rollserve.kube.release import Release

_OLDEST_OPERATOR = (1, 6)
_COMPONENT, _OPERATOR = "app.kubernetes.io/component", "kuberay-operator"
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"

Verdict = Literal["ok", "warning", "failed"]


class Finding(Output):
    check: str
    verdict: Verdict
    detail: str


def examine(release: Release) -> list[Finding]:
    """Also works before the release is installed, for the chart's defaults."""
    findings = []
    for name, check in _CHECKS.items():
        try:
            verdict, detail = check(release)
        except ForbiddenError as error:
            verdict, detail = "warning", f"not checked, see the chart's rbac.doctors. {error}"
        findings.append(Finding(check=name, verdict=verdict, detail=detail))
    return findings


def _installed(release: Release) -> bool:
    try:
        return bool(release.service)
    except NotFoundError:
        return False


def _crds(release: Release) -> tuple[Verdict, str]:
    crd = release.api.get(
        "apiextensions.k8s.io/v1", "customresourcedefinitions", "rayservices.ray.io"
    )
    if crd is None:
        return "failed", "there is no RayService CRD; install KubeRay 1.6 or later"
    schemas = {each["name"]: each["schema"] for each in crd["spec"]["versions"]}
    spec = dig(schemas, "v1", "openAPIV3Schema", "properties", "spec", "properties")
    if not dig(spec, "rayClusterConfig", "properties", "authOptions"):
        return "failed", "the RayService CRD is too old; Helm does not upgrade CRDs, so apply them"
    return "ok", "RayService v1, with token authentication"


def _operator(release: Release) -> tuple[Verdict, str]:
    for deployment in release.api.items("apps/v1", "deployments"):
        template = deployment["spec"]["template"]
        image = template["spec"]["containers"][0]["image"]
        if dig(template, "metadata", "labels", _COMPONENT) != _OPERATOR:
            continue
        if not dig(deployment, "status", "readyReplicas"):
            return "failed", f"{deployment['metadata']['name']} has no ready pod"
        if (version := re.search(r":v?([0-9]+)\.([0-9]+)[^:/]*(@|$)", image)) is None:
            return "warning", f"cannot tell the version of {image}; it must be 1.6 or later"
        if (int(version[1]), int(version[2])) < _OLDEST_OPERATOR:
            return "failed", f"{image} is older than 1.6, whose Service would lack gRPC"
        return "ok", image
    return "failed", (
        f"no pod has the label {_COMPONENT}={_OPERATOR}. Install KubeRay 1.6 or later; if your "
        "cloud runs it out of sight, turn networkPolicy.enabled off"
    )


def _gpus(release: Release) -> tuple[Verdict, str]:
    pod: Object = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    resource, needed = "nvidia.com/gpu", 1
    if _installed(release):
        pod = release.pod_spec("gpu")
        limits = pod["containers"][0]["resources"].get("limits", {})
        if not (gpus := [(key, int(count)) for key, count in limits.items() if "/" in key]):
            return "ok", "the replicas run on CPUs"
        resource, needed = gpus[0]
    nodes = release.api.items("v1", "nodes")
    counts = [int(dig(node, "status", "allocatable", resource) or 0) for node in nodes]
    large = [node for node, count in zip(nodes, counts, strict=True) if count >= needed]
    if usable := [node for node in large if _obstacle(node, pod) is None]:
        return (
            "ok",
            f"{len(usable)} of {len(nodes)} nodes can take a replica of {needed} {resource}",
        )
    if large:
        return (
            "failed",
            f"{large[0]['metadata']['name']} has the GPUs, but {_obstacle(large[0], pod)}",
        )
    return "failed", (
        f"a replica needs {needed} {resource} on one node, and the most is {max([0, *counts])}. "
        "That is fine only if a node autoscaler adds such nodes"
    )


def _obstacle(node: Object, pod: Object) -> str | None:
    labels = dig(node, "metadata", "labels") or {}
    for key, value in pod.get("nodeSelector", {}).items():
        if labels.get(key) != value:
            return f"lacks the label {key}={value} of worker.nodeSelector"
    if dig(node, "spec", "unschedulable"):
        return "is cordoned"
    for taint in dig(node, "spec", "taints") or []:
        tolerated = any(_tolerates(each, taint) for each in pod.get("tolerations", []))
        if taint["effect"] != "PreferNoSchedule" and not tolerated:
            return f"has the taint {taint['key']}, which worker.tolerations lacks"
    return None


def _tolerates(toleration: Object, taint: Object) -> bool:
    return (
        toleration.get("key") in (None, "", taint["key"])
        and toleration.get("effect") in (None, "", taint["effect"])
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == taint.get("value", "")
        )
    )


def _store(release: Release) -> tuple[Verdict, str]:
    claim: Object | None = {}
    if _installed(release):
        volumes = {each["name"]: each for each in release.pod_spec("head")["volumes"]}
        if (name := dig(volumes, "store", "persistentVolumeClaim", "claimName")) is None:
            return "ok", f"{release.variable('ROLLSERVE_STORE')} needs no volume"
        if (claim := release.get("v1", "persistentvolumeclaims", name)) is None:
            return "failed", f"the claim {name} is missing"
        if dig(claim, "status", "phase") == "Bound":
            return "ok", f"{name} is bound, {' and '.join(claim['spec']['accessModes'])}"
    wanted = dig(claim, "spec", "storageClassName")
    for each in release.api.items("storage.k8s.io/v1", "storageclasses"):
        is_default = dig(each, "metadata", "annotations", _DEFAULT_CLASS) == "true"
        if each["metadata"]["name"] == wanted or (is_default and not wanted):
            if claim:
                return "warning", "the claim is not bound yet; `rollserve kube status` says why"
            return "ok", f"the default storage class is {each['metadata']['name']}"
    missing = f"storage class {wanted}" if wanted else "default storage class"
    return "failed", f"there is no {missing}; set storeVolume.storageClass or store"


_CHECKS = {"CRDs": _crds, "operator": _operator, "GPU nodes": _gpus, "store": _store}
