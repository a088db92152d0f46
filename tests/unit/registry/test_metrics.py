from prometheus_client import CollectorRegistry
from prometheus_client import Counter as Meter

from rollserve.ingress.metrics import RolloutMetrics
from rollserve.registry.metrics import FleetMetrics, flatten


def test_the_fleets_counts_outlast_a_replica_and_count_a_repeated_report_once():
    tally, meters = FleetMetrics(lambda: 0), CollectorRegistry()
    meter = Meter("tokens", "", registry=meters)
    for source, more in (("a", 5), ("a", 0), ("a", 2), ("b", 0)):
        meter.inc(more)
        tally.add(source, flatten(meters.collect()))
    ((sample,),) = (family.samples for family in tally.families(replicas=["b"]))
    assert (sample.name, sample.value) == ("tokens_total", 14)


def test_labels_for_policies_and_keys_are_bounded_and_give_way_to_new_ones(monkeypatch):
    fleet, ingress = FleetMetrics(lambda: 0), RolloutMetrics()

    def policies(start):
        for number in range(start, start + 500):
            ingress.note_waited((str(number), "key"), 1)
        fleet.add("ingress", flatten(ingress.registry.collect()))
        (waits,) = (each for each in fleet.families([]) if each.name == "rollserve_wait_seconds")
        return {each.labels["policy"]: each.value for each in waits.samples if "count" in each.name}

    assert policies(0) == {str(number): 1 for number in range(64)} | {"(other)": 436}
    monkeypatch.setattr("rollserve.ingress.metrics._IDLE_SECONDS", 0)
    assert policies(500).keys() == {*map(str, range(936, 1000)), "(other)"}


def test_a_policys_series_last_until_no_ingress_has_them_and_others_for_good():
    now = 0
    fleet, counted = FleetMetrics(lambda: now), RolloutMetrics()
    counted.note_waited(("p", "key"), 1)
    counted.note_first_token(1)

    def counts():
        fleet.drop_stale()
        samples = (each for family in fleet.families([]) for each in family.samples)
        return {e.name: e.value for e in samples if e.name.endswith("_count") and e.value}

    for ingress in "ab":
        fleet.add(ingress, flatten(counted.registry.collect()))
    fleet.add("a", flatten(RolloutMetrics().registry.collect()))
    lasting = {"rollserve_first_token_seconds_count": 2}
    assert counts() == lasting | {"rollserve_wait_seconds_count": 2}
    now = 2 * 3600
    assert counts() == lasting
