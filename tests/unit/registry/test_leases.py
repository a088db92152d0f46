from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.limits import READER_PAUSE_SECONDS
from rollserve.core.messages import Claim, LeaseId, Origin
from rollserve.core.policies import VersionId
from rollserve.errors import ConflictError, NotFoundError, OverloadedError, QueueDrainingError
from rollserve.registry.leases import LEASE_SECONDS, Leases
from rollserve.registry.scaling import Rules, Scaler

VERSION = VersionId("p", 1)
CLAIM = Claim(Origin("api", "p", 0, 0), frozenset([VERSION]), samples=3)
RUN = LeaseId("run")


@pytest.fixture
def time():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def leases(time):
    return Leases(lambda: time.now, max_samples=100)


def test_an_id_is_taken_across_ingresses_until_it_ends(leases):
    leases.grant("a", RUN, CLAIM)
    leases.end("b", RUN)
    leases.renew("b", {}, complete=True)
    with pytest.raises(ConflictError):
        leases.grant("b", RUN, CLAIM)
    leases.end("a", RUN)
    leases.grant("b", RUN, CLAIM)


def test_an_abort_goes_once_to_the_ingress_that_runs_it(leases):
    leases.grant("a", RUN, CLAIM)
    leases.abort("run")
    assert [leases.take_aborts(ingress) for ingress in "baa"] == [set(), {"run"}, set()]
    with pytest.raises(NotFoundError):
        leases.abort("other")


def test_a_version_is_held_while_its_ingress_renews(leases, time):
    leases.grant("a", RUN, CLAIM)
    for _ in range(5):
        time.now += LEASE_SECONDS
        leases.drop_stale()
        leases.renew("a", {RUN: CLAIM}, complete=True)
        assert leases.idle_seconds(VERSION) == 0
    time.now += LEASE_SECONDS + 1
    leases.drop_stale()
    time.now += READER_PAUSE_SECONDS  # Its callers may not have noticed yet.
    assert (len(leases), leases.samples, leases.idle_seconds(VERSION)) == (0, 0, 0)
    time.now += 7
    assert leases.idle_seconds(VERSION) == 7


def test_a_new_registry_waits_to_hear_what_is_in_use(leases, time):
    time.now = LEASE_SECONDS - 1
    assert leases.idle_seconds(VERSION) == 0
    leases.renew("a", {RUN: CLAIM}, complete=True)
    time.now += 5
    assert (leases.idle_seconds(VERSION), leases.idle_seconds(VersionId("p", 2))) == (0, 4)


def test_parts_share_an_id_and_an_abort_reaches_them_all(leases):
    leases.grant("a", RUN, CLAIM)
    leases.grant("b", LeaseId("run", 1), CLAIM)
    leases.abort("run")
    assert [leases.take_aborts(ingress) for ingress in "ab"] == [{"run"}, {"run"}]
    (listed,) = leases.listing().rollouts
    assert (listed.request_id, listed.open_samples, listed.versions) == ("run", 6, [1])


def test_a_report_of_changes_leaves_the_rest_and_lapsed_leases_need_a_complete_one(leases, time):
    leases.renew("a", {RUN: CLAIM}, complete=True)
    leases.renew("a", {LeaseId("other"): CLAIM}, complete=False)
    assert (leases.samples, leases.in_step("a")) == (6, True)
    time.now += LEASE_SECONDS + 1
    leases.drop_stale()
    leases.renew("a", {}, complete=False)
    assert (leases.samples, leases.in_step("a")) == (0, False)


def test_a_full_queue_says_whether_it_is_moving(leases, time):
    leases.grant("a", RUN, CLAIM._replace(samples=100))
    for seconds, left, kind in (
        (0, 100, OverloadedError),
        (1, 99, QueueDrainingError),
        (60, 99, OverloadedError),
    ):
        time.now += seconds
        leases.renew("a", {RUN: CLAIM._replace(samples=left)}, complete=False)
        with pytest.raises(OverloadedError) as refusal:
            leases.grant("a", LeaseId("more"), CLAIM)
        assert refusal.type is kind


def test_a_burst_between_two_looks_is_seen(leases):
    leases.grant("a", RUN, CLAIM)
    leases.end("a", RUN)
    assert [leases.take_peak_samples() for _ in range(2)] == [3, 0]


@given(
    st.integers(0, 2),
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 60), st.integers(0, 2)), max_size=30),
)
def test_the_fleet_has_the_most_replicas_needed_within_the_idle_time(fewest, steps):
    now, needs = 0, [(0, 3)]
    scaler, rules = Scaler(lambda: now), Rules(fewest, 4, sequences_per_replica=10, idle_seconds=60)
    assert scaler.decide(rules, present=3, samples=0, reserved=0) == 3
    for seconds, samples, reserved in steps:
        now += seconds
        needs.append((now, max(reserved, (samples + 9) // 10)))
        expected = max(fewest, *(count for at, count in needs if now - at <= 60))
        assert scaler.decide(rules, 0, samples, reserved) == min(4, expected)
