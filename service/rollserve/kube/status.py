"""A release's state in Kubernetes, and why a pod is not running."""

import json
from contextlib import suppress
from datetime import UTC, datetime

from rollserve.core.schema import Output
from rollserve.errors import RollserveError
from rollserve.kube.api import Object, dig
from rollserve.kube.release import Release

# A lasting fault is reported again at least this often.
_WARNING_SECONDS = 330
_PROBE_SECONDS = 30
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
    starting: str | None = None
    """What its replica is doing to start."""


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
    latest = {dig(event, "involvedObject", "uid"): event for event in sorted(warnings, key=_time)}
    ready = _condition(release.service, "Ready")
    message: str | None
    if not status:
        message = "KubeRay has not taken it up; run `rollserve kube doctor`"
    elif ready.get("status") == "True":
        message = _outage(pods, dig(status, "activeServiceStatus", "rayClusterName"))
    else:
        warning = latest.get(release.service["metadata"]["uid"])
        message = _recent(warning, _WARNING_SECONDS) or ready.get("message") or "it is starting"
    return ReleaseStatus(
        release=release.name,
        namespace=release.namespace,
        ready=message is None,
        message=message,
        deployments=[
            Deployment(cluster=cluster, name=name, **{"status": "", **part})
            for cluster in ("active", "pending")
            for name, part in _serve_parts(dig(status, f"{cluster}ServiceStatus")).items()
        ],
        pods=[_describe(release, pod, latest.get(pod["metadata"]["uid"])) for pod in pods],
    )


def _outage(pods: list[Object], cluster: str | None) -> str | None:
    """KubeRay leaves its verdict as it was for as long as it cannot reach the head."""
    up = [pod["metadata"]["labels"] for pod in pods if _is_ready(pod)]
    up = [labels for labels in up if labels.get("ray.io/cluster") == cluster]
    if not any(labels.get("ray.io/node-type") == "head" for labels in up):
        return "its head is not running"
    if not any(labels.get("ray.io/serve") == "true" for labels in up):
        return "no pod takes traffic"
    return None


def _time(event: Object) -> datetime:
    times = (
        dig(event, "series", "lastObservedTime"),
        event.get("lastTimestamp"),
        event.get("eventTime"),
    )
    return datetime.fromisoformat(next(filter(None, times), event["metadata"]["creationTimestamp"]))


def _recent(event: Object | None, seconds: float) -> str | None:
    if event is None or (datetime.now(UTC) - _time(event)).total_seconds() > seconds:
        return None
    return event.get("message")


def _is_ready(pod: Object) -> bool:
    ending = "deletionTimestamp" in pod["metadata"]
    return not ending and _condition(pod, "Ready").get("status") == "True"


def _start_phase(release: Release, pod: Object) -> str | None:
    """From the replica's log, which needs no key of the service's."""
    with suppress(RollserveError):
        for line in reversed(release.api.log(pod["metadata"]["name"], "ray", release.namespace)):
            with suppress(ValueError):
                match json.loads(line):
                    case {"part": "replica", "event": "starting", "phase": str(phase)}:
                        return phase
                    case {"part": "replica"}:
                        break
    return None


def _serve_parts(cluster: Object | None) -> dict[str, Object]:
    """An application that could not be built has no deployments, only a message."""
    application = dig(cluster, "applicationStatuses", "rollserve")
    return dig(application, "serveDeploymentStatuses") or (
        {"application": application} if application else {}
    )


def _condition(holder: Object, kind: str) -> Object:
    conditions = dig(holder, "status", "conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})


def _describe(release: Release, pod: Object, warning: Object | None) -> Pod:
    status = pod.get("status", {})
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    ready, role = (
        _is_ready(pod),
        pod["metadata"]["labels"].get("app.kubernetes.io/component", "test"),
    )
    problem = next(filter(None, map(_container_problem, containers)), None)
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":
        problem = f"no node fits: {scheduled.get('message')}"
    if not ready:
        problem = problem or status.get("message") or _recent(warning, _WARNING_SECONDS)
    elif str(dig(warning, "message")).startswith("Liveness"):
        problem = problem or _recent(warning, _PROBE_SECONDS)
    running = role == "gpu" and status.get("phase") == "Running"
    return Pod(
        name=pod["metadata"]["name"],
        role=role,
        node=pod["spec"].get("nodeName"),
        phase="Terminating" if "deletionTimestamp" in pod["metadata"] else status.get("phase", ""),
        ready=ready,
        restarts=sum(each.get("restartCount", 0) for each in containers),
        problem=problem,
        starting=_start_phase(release, pod) if running else None,
    )


def _container_problem(container: Object) -> str | None:
    waiting = dig(container, "state", "waiting") or {}
    earlier = not container.get("ready") and dig(container, "lastState", "terminated")
    ended = dig(container, "state", "terminated") or earlier
    if ended and ended.get("exitCode"):
        reason = ended.get("reason", "Error")
        hint = _HINTS.get(
            reason, f"see kubectl logs -c {container['name']}{' --previous' * (ended is earlier)}"
        )
        return f"{container['name']} ended with code {ended['exitCode']} ({reason}); {hint}"
    if (reason := waiting.get("reason")) not in (None, "ContainerCreating", "PodInitializing"):
        return "; ".join(filter(None, [reason, waiting.get("message"), _HINTS.get(reason)]))
    return None
