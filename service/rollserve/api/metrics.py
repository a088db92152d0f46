"""What an ingress counts, and the whole fleet's metrics as Prometheus reads them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollserve.core.policies import VersionId
from rollserve.core.status import Status

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800, 3600)


class RolloutMeters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._rollouts = Counter(
            "rollserve_rollouts", "Ended rollouts, by outcome.", ["outcome"], registry=registry
        )
        self._continuations = Counter(
            "rollserve_continuations", "Groups sent out again.", ["cause"], registry=registry
        )
        self._seconds = Histogram(
            "rollserve_rollout_seconds", "A rollout's time.", buckets=_SECONDS, registry=registry
        )
        self._first_token = Histogram(
            "rollserve_first_token_seconds",
            "From a rollout's arrival to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        # A series that appears with its first count shows no increase, and no alert fires.
        for outcome in ("finished", "internal", "overloaded", "unavailable"):
            self._rollouts.labels(outcome)
        for cause in ("lost", "restart", "update", "kept", "drained", "moved"):
            self._continuations.labels(cause)

    def note_ended(self, outcome: str, seconds: float) -> None:
        self._rollouts.labels(outcome).inc()
        if outcome == "finished":
            self._seconds.observe(seconds)

    def note_continued(self, cause: str) -> None:
        self._continuations.labels(cause).inc()

    def note_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def render(status: Status, newest: list[VersionId], counted: list[Metric]) -> bytes:
    families = [*_gauges(status, newest), *counted]
    for family in families:
        if family.name.startswith("rollserve_"):
            family.samples = [
                sample._replace(labels={"model": status.served_model_name, **sample.labels})
                for sample in family.samples
            ]
    return generate_latest(_Snapshot(families))


def _gauges(status: Status, newest: list[VersionId]) -> Iterator[Metric]:
    replicas, scale = status.replicas, status.scale
    for name, about, value in (
        ("running_rollouts", "Open requests.", status.running_rollouts),
        ("open_samples", "Samples running or waiting.", status.open_samples),
        ("waiting_samples", "Samples not yet sent to a replica.", status.waiting_samples),
        ("ingresses", "Processes that take calls.", status.ingresses),
        ("ready_replicas", "Replicas that serve.", sum(each.state == "ready" for each in replicas)),
        ("wanted_replicas", "The autoscaler's target.", scale.wanted_replicas if scale else 0),
        ("paused", "1 while the fleet is paused.", status.pause is not None),
    ):
        yield GaugeMetricFamily(f"rollserve_{name}", about, value)
    samples = {each.id: each.running_samples for each in replicas}
    lags = {each.id: each.version_lag for each in replicas}
    for name, about, label, values in (
        ("running_samples", "Samples on a replica.", "replica", samples),
        ("version_lag", "Versions that a replica is behind.", "replica", lags),
        ("policy_version", "A policy's newest version.", "policy", dict(newest)),
    ):
        family = GaugeMetricFamily(f"rollserve_{name}", about, labels=[label])
        for key, value in values.items():
            family.add_metric([key], value)
        yield family
