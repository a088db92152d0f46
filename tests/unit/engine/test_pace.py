import pytest

from rollserve.engine.scheduler.pace import Pace

HALF_RIGHT, NEVER_RIGHT, ALWAYS_RIGHT = [5000, 2500, 1250, 1250], [10_000, 0], [0, 0, 10_000]


def chosen(rows, right, active_share=1, step_seconds=0.005):
    pace = Pace(512, active_share)
    for _ in range(20):
        pace.note(rows, step_seconds, 0.0002, right)
    return pace.choose(rows, may_draft=True)


def test_drafts_grow_with_acceptance_and_shrink_with_the_load():
    assert [chosen(rows, HALF_RIGHT)[1] for rows in (1, 16, 128, 300)] == [4, 2, 1, 0]
    assert [chosen(rows, ALWAYS_RIGHT)[1] for rows in (16, 128, 600)] == [7, 3, 0]
    assert {chosen(rows, NEVER_RIGHT)[1] for rows in (1, 16, 256)} == {0}


def test_a_few_samples_of_a_sparse_mixture_draft_less():
    assert chosen(2, HALF_RIGHT, active_share=1 / 16)[1] == 0


@pytest.mark.parametrize(("seconds", "steps"), [(0.0001, 16), (0.005, 4), (0.01, 2), (9, 1)])
def test_two_bursts_take_under_50_ms(seconds, steps):
    assert chosen(16, NEVER_RIGHT, step_seconds=seconds)[0] == steps


def play(host_seconds):
    """The GPU's busy share and each burst's steps, with two in flight and 9.4 ms for a step."""
    pace, host, ends, noted, lengths = Pace(512, 1), 0.0, [0.0, 0.0], [], []
    for seconds in host_seconds:
        if len(noted) > 1:
            pace.note(256, 0.0094, noted[-2], NEVER_RIGHT)
        lengths.append(pace.choose(256, may_draft=True)[0])
        host = max(host, ends[-2]) + seconds
        noted.append(max(0, host - ends[-1]) + 0.0001)
        ends.append(ends[-1] + noted[-1] + lengths[-1] * 0.0094)
    return sum(lengths) * 0.0094 / ends[-1], lengths


@pytest.mark.parametrize("seconds", [[0.022], [0.03], [0.015] * 7 + [0.035]])
def test_bursts_grow_to_keep_the_gpu_busy_behind_a_slow_host_and_then_shrink(seconds):
    slow = seconds * (256 // len(seconds))
    assert play(slow)[0] > 0.95
    lengths = play(slow + [0.008] * 64)[1]
    assert max(lengths) <= 4
    assert lengths[-1] == 2


def test_one_stall_of_the_host_leaves_bursts_short():
    assert max(play([0.008] * 64 + [1.0] + [0.008] * 64)[1]) == 2
