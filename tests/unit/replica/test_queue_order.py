from rollserve.core import limits
from rollserve.core.inputs import ModelInput
from rollserve.core.jobs import Flow, GroupJob, SampleJob, Terms
from rollserve.core.requests import Sampling
from rollserve.replica.queue_order import QueueOrder


def job(n=8, **flow):
    samples = list(map(SampleJob, range(n)))
    return GroupJob(Terms(flow=Flow(**flow)), ModelInput.of([1]), Sampling(), 100, samples)


def test_one_flow_keeps_its_order_and_a_group_stays_together():
    order = QueueOrder()
    groups = [order.open(job()) for _ in range(5)]
    assert groups == sorted(groups)
    assert [len(set(ranks)) for ranks in groups] == [1] * 5


def test_a_newcomer_passes_a_batch_a_large_group_and_many_requests():
    many = [job(1, request_id=str(index)) for index in range(200)]
    for jobs in ([job()] * 25, [job(200)], many):
        order = QueueOrder()
        queued = sorted(rank for each in jobs for rank in order.open(each))
        order.note_started(queued[49])
        (rank,) = order.open(job(1, caller="other"))
        assert 50 <= sum(each <= rank for each in queued) <= 64


def test_priority_outweighs_any_place_and_fits_vllms_integer():
    order = QueueOrder()
    order.note_started(2**62 - 1)
    priorities = [-limits.PRIORITY, -1, 0, 1, limits.PRIORITY]
    ranks = [order.open(job(priority=each))[0] for each in reversed(priorities)][::-1]
    assert ranks == sorted(set(ranks))
    assert max(map(abs, ranks)) < 2**63


def test_nothing_is_left_behind():
    order, jobs = QueueOrder(), [job(), job(), job(policy="q"), job(caller="b", priority=1)]
    for each in jobs:
        order.note_started(order.open(each)[0])
    for each in jobs:
        order.close(each)
    assert vars(order) == {"_clock": 0, "_last": {}, "_groups": {}, "_branches": {}}
