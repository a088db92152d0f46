"""Rewards, and the figures that are made of them."""

import asyncio
import itertools
import json
import sys
import threading
from statistics import fmean

import numpy as np
import pytest

from rollserve.errors import BadRequestError
from rollserve.evaluation import estimates
from rollserve.evaluation.grader import Grader
from rollserve.evaluation.journal import Plan
from rollserve.evaluation.summary import compare, summarize


def saved(path, rows, ids=None, digest=None):
    """A row is its rewards, or None if it failed."""
    lines = [
        {"error": {"code": "grader", "message": ""}}
        if row is None
        else {"samples": [{"finish_reason": "stop" if r else "length", "reward": r} for r in row]}
        for row in rows
    ]
    named = (line | {"id": ids[at]} if ids else line for at, line in enumerate(lines))
    path.write_text("".join(json.dumps(line) + "\n" for line in named))
    if digest:
        plan = Plan(input_sha256=digest, options={}, policy=None)
        path.with_name(f"{path.name}.run").write_text(plan.model_dump_json())
    return path


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    for n in range(1, 8):
        for passed, k in itertools.product(range(n + 1), range(1, n + 1)):
            subsets = itertools.combinations([1] * passed + [0] * (n - passed), k)
            assert estimates.pass_at(k, n, passed) == pytest.approx(fmean(map(any, subsets)))
    assert estimates.pass_at(2000, 4000, 1) == 0.5


@pytest.mark.parametrize(
    ("freedom", "quantile"), [(1, 12.7062), (2, 4.3027), (30, 2.0423), (10**6, 1.96)]
)
def test_students_quantile_is_the_tables(freedom, quantile):
    assert estimates._student_quantile(freedom) == pytest.approx(quantile, abs=1e-4)


@pytest.mark.parametrize(
    ("passed", "rows", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_single_trials_get_wilsons_interval(passed, rows, interval):
    """The examples of Newcombe (1998), Two-sided confidence intervals for the single proportion."""
    found = estimates.share([1] * passed + [0] * (rows - passed))
    assert (found.low, found.high) == pytest.approx(interval, abs=1e-4)


def test_the_interval_covers_the_truth_though_a_rows_samples_go_together():
    chance = np.random.default_rng(0)
    runs = chance.binomial(8, chance.beta(0.3, 0.7, (1000, 60))) / 8
    found = [estimates.share(list(run)) for run in runs]
    assert 0.93 < fmean(each.low < 0.3 < each.high for each in found) < 0.97


def test_the_paired_interval_is_that_of_students_sleep_data(tmp_path):
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    first = saved(tmp_path / "a", [*([e] for e in before), [9]], range(11), "one")
    second = saved(tmp_path / "b", [None, *([e] for e in after[::-1])], range(10, -1, -1), "two")
    found = compare(first, second)
    assert [*found.difference.wire().values()] == pytest.approx([1.58, 0.7001, 2.4599], abs=1e-4)
    assert (found.rows, found.unpaired, found.better, found.worse) == (10, 2, 9, 0)
    assert [each.row for each in found.changes[:2]] == ["8", "1"]


def test_rows_of_different_inputs_are_not_paired_by_line(tmp_path):
    first = saved(tmp_path / "a", [[0], [1]], digest="one")
    assert compare(first, saved(tmp_path / "b", [[1], [1]], digest="one")).difference.value == 0.5
    with pytest.raises(BadRequestError, match="different inputs"):
        compare(first, saved(tmp_path / "b", [[1], [1]], digest="two"))
    with pytest.raises(BadRequestError, match="has no rewards"):
        compare(first, saved(tmp_path / "c", [None]))


def test_a_summary_leaves_failed_rows_out(tmp_path):
    found = summarize(saved(tmp_path / "a", [[0, 0, 0, 1], None, [0] * 4]), [])
    assert (found.mean.value, found.cut_by_length) == (0.125, 0.875)
    assert {k: each.value for k, each in found.pass_at.items()} == {1: 0.125, 4: 0.5}
    assert summarize(saved(tmp_path / "a", [[40, 70]]), []).pass_at == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"samples": [{"fin', "not whole JSON"),
        ("[1]", "no samples"),
        ('{"prompt": "a"}', "no samples"),
        ('{"samples": [{"finish_reason": "stop", "reward": NaN}]}', "reward"),
    ],
)
def test_a_line_that_is_no_result_is_named(tmp_path, text, cause):
    (path := tmp_path / "a").write_text(f"\n{text}")
    with pytest.raises(BadRequestError, match=f"line 2 of .*{cause}"):
        summarize(path, [])


@pytest.fixture
def grader(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "own_rewards.py").write_text("def run(text, row):\n    return eval(text)")
    yield Grader(f"{tmp_path}/own_rewards.py:run")
    del sys.modules["own_rewards"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("row.pop('answer') == 4", [1.0, 1.0]),
        ("__import__('numpy').float32(0.5)", [0.5, 0.5]),
        ("None", "it gave None"),
        ("'1'", "not a finite number"),
        ("float('nan')", "it gave nan"),
        ("__import__('sys').exit(3)", "SystemExit"),
    ],
)
def test_a_grader_gives_numbers_or_fails_its_row(grader, text, expected):
    found = grader.serve(grader.grade([text] * 2, {"answer": 4}))
    assert found == expected if isinstance(expected, list) else expected in found


def test_the_loop_turns_while_the_main_thread_grades(grader):
    meeting = threading.Barrier(2)

    def wait(*_):
        meeting.wait()
        return threading.current_thread() is threading.main_thread()

    async def run():
        grading = asyncio.create_task(grader.grade([""], {}))
        await asyncio.sleep(0)
        meeting.wait()
        return await grading

    grader._function = wait
    assert grader.serve(run()) == [1.0]


def test_ctrl_c_in_a_grader_ends_the_run(grader):
    with pytest.raises(KeyboardInterrupt):
        grader.serve(grader.grade(["exec('raise KeyboardInterrupt')"], {}))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("math", "MODULE:FUNCTION"), ("absent:f", "No module"), ("math:pi", "not a function")],
)
def test_a_grader_that_cannot_be_had_is_refused_at_once(name, cause, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(BadRequestError, match=cause):
        Grader(name)
