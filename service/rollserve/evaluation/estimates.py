"""Means with 95% intervals. Each value is a row's, since a row's samples are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from rollserve.core.schema import Output

_CONFIDENCE = 0.95


class Estimate(Output):
    value: float
    low: float | None = None
    high: float | None = None
    """One row gives no interval."""

    def __str__(self) -> str:
        interval = "" if self.low is None else f"  (95%: {self.low:.4g} to {self.high:.4g})"
        return f"{self.value:.4g}{interval}"


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of a row's samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def mean(values: Sequence[float]) -> Estimate:
    """With Student's interval."""
    centre, rows = float(np.mean(values)), len(values)
    if rows < 2:
        return Estimate(value=centre)
    reach = _student_quantile(rows - 1) * float(np.std(values, ddof=1)) / math.sqrt(rows)
    return Estimate(value=centre, low=centre - reach, high=centre + reach)


def share(values: Sequence[float]) -> Estimate:
    """Of values from 0 to 1, with Wilson's interval, which also holds near both ends.

    It counts as many single trials as would have the variance that the rows have.
    """
    centre, rows, variance = float(np.mean(values)), len(values), float(np.var(values))
    if rows < 2:
        return Estimate(value=centre)
    trials = rows * centre * (1 - centre) / variance if min(values) < max(values) else rows
    weight = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2) ** 2 / trials
    reach = math.sqrt(weight * centre * (1 - centre) + weight**2 / 4)
    low, high = ((centre + weight / 2 + side * reach) / (1 + weight) for side in (-1, 1))
    return Estimate(value=centre, low=max(0.0, low), high=min(1.0, high))


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) * tan(angle), the density is cos(angle) ** (freedom - 1)."""
    edges = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(freedom)), 10_001)
    mass = np.cumsum([0, *np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)])
    return math.sqrt(freedom) * math.tan(np.interp(_CONFIDENCE, mass / mass[-1], edges))
