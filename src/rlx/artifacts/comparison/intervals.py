"""The mean of independent values, with Student's t interval."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """An estimate is a mean with the ends of its interval. One value alone has no interval."""

    mean: float
    low: float | None = None
    high: float | None = None

    def text(self, sign: str = "") -> str:
        """`sign` is "+" for a difference."""
        interval = "no interval" if self.low is None else f"{self.low:{sign}.3f} to {self.high:{sign}.3f}"
        return f"{self.mean:{sign}.3f} ({interval})"


def estimate(values: Sequence[float]) -> Estimate:
    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(mean)
    deviation = math.dist(values, [mean] * count) / math.sqrt(count - 1)
    width = t_quantile(count - 1) * deviation / math.sqrt(count)
    return Estimate(mean, mean - width, mean + width)


def stated_estimate(values: Sequence[float]) -> Estimate:
    """Return the estimate for a table. Equal values would give an interval without a width, a false certainty."""
    return Estimate(fmean(values)) if math.isclose(min(values), max(values), abs_tol=1e-12) else estimate(values)


@functools.cache
def t_quantile(freedom: int) -> float:
    """Return the t for which Student's distribution with so many degrees of freedom has CONFIDENCE within ±t.

    With t = sqrt(freedom) tan(angle), the angle's density is proportional to cos(angle) ** (freedom - 1).
    """
    widest = min(math.pi / 2, 10 / math.sqrt(freedom))  # beyond which the density is below exp(-48)
    edges = np.linspace(0, widest, 100_001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges))
