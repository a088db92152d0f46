from prometheus_client import CollectorRegistry
from prometheus_client import Counter as Meter

from rollserve.registry.metrics import FleetMetrics


def test_the_fleets_counts_outlast_a_replica_and_count_a_repeated_report_once():
    tally, meters = FleetMetrics(lambda: 0), CollectorRegistry()
    meter = Meter("tokens", "", registry=meters)
    for source, more in (("a", 5), ("a", 0), ("a", 2), ("b", 0)):
        meter.inc(more)
        tally.add(source, meters.collect())
    ((sample,),) = (family.samples for family in tally.families(replicas=["b"]))
    assert (sample.name, sample.value) == ("tokens_total", 14)
