"""The fleet's status as Prometheus metrics. Every ingress reads it from the registry."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollserve.core.status import Status


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        fleet, each = ["model"], ["model", "replica"]
        rollouts = GaugeMetricFamily("rollserve_running_rollouts", "Open requests.", labels=fleet)
        ready = GaugeMetricFamily("rollserve_ready_replicas", "Replicas that serve.", labels=fleet)
        samples = GaugeMetricFamily("rollserve_running_samples", "Open samples.", labels=each)
        tokens = CounterMetricFamily("rollserve_generated_tokens", "Tokens drawn.", labels=each)
        rollouts.add_metric([status.model], status.running_rollouts)
        ready.add_metric([status.model], sum(each.state == "ready" for each in status.replicas))
        for replica in status.replicas:
            samples.add_metric([status.model, replica.id], replica.running_samples)
            tokens.add_metric([status.model, replica.id], replica.generated_tokens)
        yield from (rollouts, ready, samples, tokens)


def render(status: Status) -> bytes:
    return generate_latest(_Snapshot(status))
