from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.core.jobs import Flow
from rollserve.ingress.fair_queue import FairQueue


def flow(caller="a", policy="p", request="r", priority=0):
    return Flow(priority, caller, policy, 1, request)


def serve(queue, lengths, steps, running=None):
    """Flows that always have more, on 32 seats. Gives the tokens that each got."""
    running, served = deque() if running is None else running, Counter()
    for each in lengths:
        queue.push(each, (each, 0))
    for _ in range(steps):
        while len(running) < 32:
            each, number = item = next(queue.heads())
            queue.push(each, (each, number + 1))
            queue.charge(each, 0, 1)
            queue.remove(each, item)
            running.append((each, lengths.get(each, 50)))
        for _ in range(32):
            each, left = running.popleft()
            served[each] += 1
            queue.charge(each, 1, -(left == 1))
            if left > 1:
                running.append((each, left - 1))
    return served


@pytest.mark.parametrize(
    "shares",
    [
        {flow("a"): 1 / 2, flow("b"): 1 / 2},
        {flow("a"): 1 / 2, flow("b", "p"): 1 / 4, flow("b", "q"): 1 / 4},
        {flow(policy="q"): 1 / 2, flow(request="1"): 1 / 4, flow(request="2"): 1 / 4},
    ],
)
def test_each_level_divides_tokens_evenly_whatever_the_lengths(shares):
    served = serve(FairQueue(), dict(zip(shares, (5, 300, 40), strict=False)), steps=1500)
    assert {each: served[each] / served.total() for each in shares} == pytest.approx(shares, 0.05)


def test_a_latecomer_is_owed_nothing_for_the_time_before():
    queue, running = FairQueue(), deque()
    serve(queue, {flow("early"): 50}, 1500, running)
    served = serve(queue, {flow("late"): 50}, 1000, running)
    assert served[flow("late")] == pytest.approx(served[flow("early")], 0.1)


def test_a_lower_priority_goes_first_however_much_it_has_had():
    served = serve(FairQueue(), {flow("a", priority=1): 5, flow("b", priority=-1): 5}, steps=50)
    assert served.keys() == {flow("b", priority=-1)}


def test_only_a_flow_below_its_share_may_pass_full_replicas():
    queue = FairQueue()
    queue.charge(flow(), 0, 100)
    later, many = flow(priority=1), [flow(policy="q", request=str(each)) for each in range(50)]
    others = [flow("b"), flow(request="other"), flow(priority=-1)]
    for each in (flow(), later, *others, *many):
        queue.push(each, each)
    queue.charge(many[0], 0, 30)
    assert [each for each in (flow(), later, many[1]) if queue.within_share(each, 8, 100)] == []
    assert all(queue.within_share(each, 8, 100) for each in others)


@given(st.lists(st.tuples(st.tuples(*[st.integers(0, 1)] * 5), st.integers(0, 3)), max_size=60))
def test_items_of_a_flow_keep_their_order_and_nothing_is_left_behind(steps):
    queue, waiting, running = FairQueue(), {}, []
    for number, (fields, action) in enumerate([*steps, *[((0,) * 5, 2)] * len(steps)]):
        if action < 2:
            queue.push(waiting.setdefault(number, Flow(*fields)), number)
        elif action == 2 and waiting:
            each = waiting[first := next(queue.heads())]
            assert each.priority == min(other.priority for other in waiting.values())
            assert first == min(key for key, other in waiting.items() if other == each)
            queue.charge(each, 3, 1)
            queue.remove(waiting.pop(first), first)
            running.append(each)
        elif running:
            queue.charge(running.pop(0), 7, -1)
    for each in running:
        queue.charge(each, 0, -1)
    assert (waiting, queue._root.children, list(queue.heads())) == ({}, {}, [])


def test_callers_are_served_in_proportion_to_their_shares():
    queue, flows = (
        FairQueue(),
        {name: Flow(0, name, share=share) for name, share in (("a", 3), ("b", 1))},
    )
    for name, flow in flows.items():
        for number in range(400):
            queue.push(flow, (name, number))
    sent = []
    for _ in range(400):
        sent.append((item := next(queue.heads()))[0])
        queue.remove(flows[item[0]], item)
        queue.charge(flows[item[0]], 100, 0)
    assert sent.count("a") == pytest.approx(300, abs=2)
