"""Adds up the metrics of every process, so that any ingress can answer for the whole fleet."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

from rollserve.errors import RollserveError

# A process that was cut off may come back, and its counts must not be added twice.
_MEMORY_SECONDS = 3600.0

_Series = tuple[str, tuple[tuple[str, str], ...]]


@dataclass
class _Source:
    heard_at: float = 0.0
    counted: dict[_Series, float] = field(default_factory=dict)
    gauges: list[Metric] = field(default_factory=list)


class FleetMetrics:
    """Counters and histograms are the fleet's sums, and keep what a lost process had counted.

    Gauges stay apart, under the label `replica`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)
        self._totals: dict[str, tuple[Metric, defaultdict[_Series, float]]] = {}

    def add(self, source_id: str, families: Iterable[Metric]) -> None:
        """Takes all that a process has counted since its start."""
        source = self._sources[source_id]
        source.heard_at, source.gauges = self._clock(), []
        before = source.counted
        source.counted = {
            key: value for key, value in before.items() if "caller" not in dict(key[1])
        }
        for family in families:
            if family.type == "gauge":
                source.gauges.append(family)
                continue
            _, totals = self._totals.setdefault(family.name, (family, defaultdict(float)))
            for sample in family.samples:
                if not sample.name.endswith("_created"):
                    series = sample.name, tuple(sample.labels.items())
                    totals[series] += max(0, sample.value - before.get(series, 0))
                    source.counted[series] = max(sample.value, before.get(series, 0))

    def drop_stale(self) -> None:
        for source_id, source in list(self._sources.items()):
            if self._clock() - source.heard_at > _MEMORY_SECONDS:
                del self._sources[source_id]
        # Policies and keys come and go, so their series last only while some ingress has them.
        for _, totals in self._totals.values():
            for series in [each for each in totals if "caller" in dict(each[1])]:
                if not any(series in source.counted for source in self._sources.values()):
                    del totals[series]

    def families(self, replicas: Collection[str]) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for name, (family, totals) in self._totals.items():
            merged[name] = _empty(family)
            for (sample_name, labels), value in totals.items():
                merged[name].add_sample(sample_name, dict(labels), value)
        for replica in sorted(self._sources.keys() & replicas):
            for family in self._sources[replica].gauges:
                into = merged.setdefault(family.name, _empty(family))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
        return list(merged.values())


class PushMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._pushes = Counter(
            "rollserve_pushes", "Pushes, by outcome.", ["outcome"], registry=self.registry
        )
        self._seconds = Histogram(
            "rollserve_push_seconds",
            "From the start of an upload to its publication.",
            buckets=(0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300),
            registry=self.registry,
        )
        # A series that appears with its first count shows no increase, and no alert fires.
        for outcome in ("published", "refused", "failed"):
            self._pushes.labels(outcome)

    def note_published(self, seconds: float) -> None:
        self._pushes.labels("published").inc()
        self._seconds.observe(seconds)

    def note_failed(self, error: RollserveError) -> None:
        self._pushes.labels("refused" if error.status < 500 else "failed").inc()


def _empty(family: Metric) -> Metric:
    return Metric(family.name, family.documentation, family.type)
