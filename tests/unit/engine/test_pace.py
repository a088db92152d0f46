import pytest

from rollserve.engine.scheduler.pace import Pace

HALF_RIGHT, NEVER_RIGHT, ALWAYS_RIGHT = [5000, 2500, 1250, 1250], [10_000, 0], [0, 0, 10_000]


def chosen(rows, right, active_share=1, step_seconds=0.005):
    pace = Pace(512, active_share)
    for _ in range(20):
        pace.note(rows, step_seconds, right)
    return pace.choose(rows)


def test_drafts_grow_with_acceptance_and_shrink_with_the_load():
    assert [chosen(rows, HALF_RIGHT)[1] for rows in (1, 16, 128, 300)] == [4, 2, 1, 0]
    assert [chosen(rows, ALWAYS_RIGHT)[1] for rows in (16, 128, 600)] == [7, 3, 0]
    assert {chosen(rows, NEVER_RIGHT)[1] for rows in (1, 16, 256)} == {0}


def test_a_few_samples_of_a_sparse_mixture_draft_less():
    assert chosen(2, HALF_RIGHT, active_share=1 / 16)[1] == 0


@pytest.mark.parametrize(("seconds", "steps"), [(0.0001, 16), (0.005, 4), (0.01, 2), (9, 1)])
def test_two_bursts_take_under_50_ms(seconds, steps):
    assert chosen(16, NEVER_RIGHT, step_seconds=seconds)[0] == steps
