"""A release's state in Kubernetes, and why a pod is not running."""

from rollserve.core.schema import Output
from rollserve.kube.api import Object, dig
from rollserve.kube.release import Release

_HINTS = {
    "CreateContainerConfigError": "a Secret that it names may be missing",
    "ErrImagePull": "check image.repository and image.pullSecrets",
    "ImagePullBackOff": "check image.repository and image.pullSecrets",
    "OOMKilled": "raise its memory in the chart's resources",
}


class Deployment(Output):
    cluster: str
    """The cluster that takes traffic is `active`, and one that is to replace it `pending`."""
    name: str
    status: str
    message: str | None = None


class Pod(Output):
    name: str
    role: str
    node: str | None = None
    phase: str
    ready: bool
    restarts: int
    problem: str | None = None


class ReleaseStatus(Output):
    release: str
    namespace: str
    ready: bool
    message: str | None = None
    deployments: list[Deployment]
    pods: list[Pod]


def read_status(release: Release) -> ReleaseStatus:
    status, api = release.service.get("status", {}), release.api
    selector = f"app.kubernetes.io/part-of=rollserve,app.kubernetes.io/instance={release.name}"
    pods = api.items("v1", "pods", release.namespace, labelSelector=selector)
    warnings = api.items("v1", "events", release.namespace, fieldSelector="type=Warning")
    warnings.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
    latest = {dig(event, "involvedObject", "uid"): event.get("message") for event in warnings}
    ready = _condition(release.service, "Ready")
    message = ready.get("message")
    if ready.get("status") != "True":
        message = latest.get(release.service["metadata"]["uid"]) or message
    if not status and message is None:
        message = "KubeRay has not taken it up; run `rollserve kube doctor`"
    return ReleaseStatus(
        release=release.name,
        namespace=release.namespace,
        ready=ready.get("status") == "True",
        message=message,
        deployments=[
            Deployment(cluster=cluster, name=name, **{"status": "", **part})
            for cluster in ("active", "pending")
            for name, part in _serve_parts(dig(status, f"{cluster}ServiceStatus")).items()
        ],
        pods=[_describe(pod, latest.get(pod["metadata"]["uid"])) for pod in pods],
    )


def _serve_parts(cluster: Object | None) -> dict[str, Object]:
    """An application that could not be built has no deployments, only a message."""
    application = dig(cluster, "applicationStatuses", "rollserve")
    return dig(application, "serveDeploymentStatuses") or (
        {"application": application} if application else {}
    )


def _condition(holder: Object, kind: str) -> Object:
    conditions = dig(holder, "status", "conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def _describe(pod: Object, warning: str | None) -> Pod:
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    ready = _condition(pod, "Ready").get("status") == "True"
    problem = next(filter(None, map(_container_problem, containers)), None)
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":
        problem = f"no node fits: {scheduled.get('message')}"
    if not ready:
        problem = problem or status.get("message") or warning
    return Pod(
        name=pod["metadata"]["name"],
        role=pod["metadata"]["labels"].get("app.kubernetes.io/component", "test"),
        node=pod["spec"].get("nodeName"),
        phase="Terminating" if "deletionTimestamp" in pod["metadata"] else status.get("phase", ""),
        ready=ready,
        restarts=sum(each.get("restartCount", 0) for each in containers),
        problem=problem,
    )


def _container_problem(container: Object) -> str | None:
    waiting = dig(container, "state", "waiting") or {}
    ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    if ended and ended.get("exitCode"):
        reason = ended.get("reason", "Error")
        hint = _HINTS.get(reason, "see kubectl logs --previous")
        return f"{container['name']} ended with code {ended['exitCode']} ({reason}); {hint}"
    if (reason := waiting.get("reason")) not in (None, "ContainerCreating", "PodInitializing"):
        return "; ".join(filter(None, [reason, waiting.get("message"), _HINTS.get(reason)]))
    return None
