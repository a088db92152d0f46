"""The whole fleet's metrics as Prometheus reads them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from rollserve.core.policies import VersionId
from rollserve.core.status import Status, WaitCause

_TENANT_LABELS = ("policy", "caller")


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def render(status: Status, newest: list[VersionId], counted: list[Metric], *, names: bool) -> bytes:
    """Without `names`, the series of all policies and keys are added up."""
    families = [*_gauges(status, newest if names else []), *counted]
    for family in families:
        if not names:
            _merge_tenants(family)
        if family.name.startswith("rollserve_"):
            family.samples = [
                sample._replace(labels={"model": status.served_model_name, **sample.labels})
                for sample in family.samples
            ]
    return generate_latest(_Snapshot(families))


def _merge_tenants(family: Metric) -> None:
    totals: defaultdict[tuple[str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
    for sample in family.samples:
        labels = tuple(each for each in sample.labels.items() if each[0] not in _TENANT_LABELS)
        totals[sample.name, labels] += sample.value
    family.samples = [Sample(name, dict(labels), value) for (name, labels), value in totals.items()]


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
        ("keys_file_damaged", "1 while the keys file has a fault.", bool(status.keys_fault)),
    ):
        yield GaugeMetricFamily(f"rollserve_{name}", about, value)
    samples = {each.id: each.running_samples for each in replicas}
    lags = {each.id: each.version_lag for each in replicas}
    waits = dict.fromkeys(get_args(WaitCause), 0.0)
    if status.oldest_wait is not None:
        waits[status.oldest_wait.cause] = status.oldest_wait.seconds
    for name, about, label, values in (
        ("oldest_wait_seconds", "The longest wait for a first token.", "cause", waits),
        ("running_samples", "Samples on a replica.", "replica", samples),
        ("version_lag", "Versions that a replica is behind.", "replica", lags),
        ("policy_version", "A policy's newest version.", "policy", dict(newest)),
    ):
        family = GaugeMetricFamily(f"rollserve_{name}", about, labels=[label])
        for key, figure in values.items():
            family.add_metric([key], figure)
        yield family
