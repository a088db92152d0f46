"""Adds up the metrics of every process, so that any ingress can answer for the whole fleet."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

from rollserve.errors import RollserveError

# A process that was cut off may come back, and its counts must not be added twice.
_MEMORY_SECONDS = 3600.0

_Series = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name, and its labels."""


class Family(NamedTuple):
    """A metric on its way here. Prometheus's own objects take far longer to unpickle and add up."""

    name: str
    documentation: str
    type: str
    values: dict[_Series, float]


def flatten(metrics: Iterable[Metric]) -> list[Family]:
    families = []
    for each in metrics:
        samples = (sample for sample in each.samples if not sample.name.endswith("_created"))
        values = {(sample.name, tuple(sample.labels.items())): sample.value for sample in samples}
        families.append(Family(each.name, each.documentation, each.type, values))
    return families


@dataclass
class _Source:
    heard_at: float = 0.0
    counted: dict[str, dict[_Series, float]] = field(default_factory=dict)
    """By family."""
    gauges: list[Family] = field(default_factory=list)


class FleetMetrics:
    """Counters and histograms are the fleet's sums, and keep what a lost process had counted.

    Gauges stay apart, under the label `replica`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sources: defaultdict[str, _Source] = defaultdict(_Source)
        self._totals: dict[str, Family] = {}

    def add(self, source_id: str, families: list[Family]) -> None:
        """Takes all that a process has counted since its start."""
        source = self._sources[source_id]
        source.heard_at = self._clock()
        source.gauges = [each for each in families if each.type == "gauge"]
        for family in (each for each in families if each.type != "gauge"):
            totals = self._totals.setdefault(family.name, family._replace(values={})).values
            counted = source.counted.setdefault(family.name, {})
            for series, value in family.values.items():
                if (before := counted.get(series)) is None or value > before:
                    totals[series] = totals.get(series, 0) + value - (before or 0)
                    counted[series] = value
            if len(counted) > len(family.values):
                self._forget(family.name, counted, counted.keys() - family.values.keys())

    def drop_stale(self) -> None:
        for source_id, source in list(self._sources.items()):
            if self._clock() - source.heard_at > _MEMORY_SECONDS:
                del self._sources[source_id]
                for name, counted in source.counted.items():
                    self._forget(name, counted, list(counted))

    def families(self, replicas: Collection[str]) -> list[Metric]:
        found: list[tuple[Family, dict[str, str]]] = [(each, {}) for each in self._totals.values()]
        found += [
            (family, {"replica": replica})
            for replica in sorted(self._sources.keys() & replicas)
            for family in self._sources[replica].gauges
        ]
        merged: dict[str, Metric] = {}
        for family, more in found:
            into = merged.setdefault(family.name, Metric(*family[:3]))
            for (name, labels), value in family.values.items():
                into.add_sample(name, dict(labels) | more, value)
        return list(merged.values())

    def _forget(self, name: str, counted: dict[_Series, float], gone: Iterable[_Series]) -> None:
        """Policies and keys come and go, so their series last only while some ingress has them."""
        for series in (each for each in gone if "caller" in dict(each[1])):
            del counted[series]
            if not any(series in each.counted.get(name, ()) for each in self._sources.values()):
                del self._totals[name].values[series]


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
