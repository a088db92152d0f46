import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.ingress.balancer import Running, plan_moves
from tests.support.in_process import cluster, samples, start, until
from tests.support.scripted import assert_scripted

REPLICAS = "abc"
GROUPS = st.tuples(
    st.sampled_from(REPLICAS),
    st.integers(1, 64),
    *[st.integers(1, 8000)] * 3,
    st.sampled_from(["", "ab", REPLICAS]),
)


def spread(groups):
    loads = [sum(each.weight for each in groups if each.replica == key) for key in REPLICAS]
    return sum(load**2 for load in loads)


@given(st.lists(GROUPS, max_size=12))
def test_moves_even_out_the_load_and_come_to_an_end(given_groups):
    groups = [Running(key, *each) for key, each in enumerate(given_groups)]
    while moves := plan_moves(groups, REPLICAS):
        before = spread(groups)
        for key, target in moves:
            assert target in groups[key].targets
            groups[key] = groups[key]._replace(replica=target)
        assert spread(groups) < before


@pytest.mark.parametrize(
    ("prompt", "left", "moves"), [(500, 2000, 1), (10**5, 2000, 0), (500, 20, 0)]
)
def test_a_move_must_pay_for_its_prefill(prompt, left, moves):
    groups = [Running(key, "a", 16, prompt, 300, left, "ab") for key in range(5)]
    assert len(plan_moves(groups, "ab")) == moves


@pytest.mark.parametrize(
    ("options", "moves"), [({}, True), ({"seed": 1}, False), ({"presence_penalty": 1}, False)]
)
async def test_a_new_replica_takes_over_running_groups_with_every_token(tmp_path, options, moves):
    async with cluster(tmp_path) as (fleet, ingress):
        prompts = [[index] for index in range(8)]
        running = await start(fleet, ingress, prompts, n=16, max_tokens=600, **options)
        await until(lambda: fleet.delivered > 128 * 4)
        late = fleet.groups[fleet.add_replica()]
        result = await running
        assert (late.generated_tokens > 0) == moves
        assert fleet.drawn() == sum(len(each.token_ids) for each in samples(result)) == 128 * 600
        for group in result.groups:
            assert_scripted(group, fleet.marks)
