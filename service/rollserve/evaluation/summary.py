"""What one evaluation's results come to, and how two differ."""

import json
from pathlib import Path
from statistics import fmean

from rollserve.core.schema import Output
from rollserve.errors import BadRequestError
from rollserve.evaluation import estimates
from rollserve.evaluation.estimates import Estimate
from rollserve.evaluation.journal import read_plan
from rollserve.evaluation.results import read_results

PASS_REWARD = 1.0
_CHANGES_SHOWN = 10


class Summary(Output):
    """A row that failed has no reward, and counts in no mean."""

    cut_by_length: float | None = None
    """The share of samples."""
    mean: Estimate | None = None
    pass_at: dict[int, Estimate] | None = None


class Change(Output):
    row: str
    first: float
    second: float


class Comparison(Output):
    rows: int
    """Those that have rewards in both. All else is over these."""
    unpaired: int
    """The lines of both files that were left out."""
    first: float
    second: float
    difference: Estimate
    """The second's mean reward less the first's."""
    better: int
    worse: int
    changes: list[Change]
    """The largest."""


def summarize(path: Path, pass_at: list[int]) -> Summary:
    """Without `pass_at`, rewards that are all 0 or 1 get pass@1 and pass@n."""
    rows, samples, cut = [], 0, 0
    for group in read_results(path):
        rows += [group.rewards] if group.rewards else []
        samples += len(group.samples)
        cut += sum(each.finish_reason == "length" for each in group.samples)
    summary = Summary(cut_by_length=cut / samples if samples else None)
    if not rows:
        return summary
    binary = all(reward in (0, 1) for row in rows for reward in row)
    summary.mean = (estimates.share if binary else estimates.mean)(list(map(fmean, rows)))
    counts = [(len(row), sum(reward >= PASS_REWARD for reward in row)) for row in rows]
    summary.pass_at = {
        k: estimates.share([estimates.pass_at(k, *row) for row in counts])
        for k in pass_at or ([1, min(map(len, rows))] if binary else [])
    }
    return summary


def compare(first: Path, second: Path) -> Comparison:
    paths = first, second
    rows = [[(e.line, e.id, e.name, e.rewards) for e in read_results(path)] for path in paths]
    inputs = {plan.input_sha256 for plan in map(read_plan, paths) if plan is not None}
    ids = [[json.dumps(row_id) for _, row_id, _, rewards in own if rewards] for own in rows]
    by_id = all("null" not in own and len({*own}) == len(own) for own in ids)
    if len(inputs) > 1 and not by_id:
        raise BadRequestError(
            f"{first} and {second} come from different inputs, so each row needs an id of its own"
        )
    means = []
    for path, own in zip(paths, rows, strict=True):
        graded = [(name if by_id else line, name, fmean(r)) for line, _, name, r in own if r]
        means.append({key: (name, value) for key, name, value in graded})
        if not graded:
            raise BadRequestError(f"{path} has no rewards; run eval with --grader")
        if len(means[-1]) < len(graded):
            raise BadRequestError(f"{path} has rows that neither an id nor a line tells apart")
    before, after = means
    pairs = [
        Change(row=name, first=value, second=after[key][1])
        for key, (name, value) in before.items()
        if key in after
    ]
    if not pairs:
        raise BadRequestError(f"no row has rewards in both {first} and {second}")
    gains = [each.second - each.first for each in pairs]
    changed = [each for each in pairs if each.first != each.second]
    return Comparison(
        rows=len(pairs),
        unpaired=sum(map(len, rows)) - 2 * len(pairs),
        first=fmean(each.first for each in pairs),
        second=fmean(each.second for each in pairs),
        difference=estimates.mean(gains),
        better=sum(gain > 0 for gain in gains),
        worse=sum(gain < 0 for gain in gains),
        changes=sorted(changed, key=lambda each: -abs(each.second - each.first))[:_CHANGES_SHOWN],
    )
