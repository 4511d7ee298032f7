"""What n answers to a prompt say about k of them, exactly, and how sure a mean over prompts is."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist

import numpy as np


def pass_at_k(right: Sequence[bool], k: int) -> float:
    """Return the share of the subsets of k answers that hold a right one."""
    return 1 - math.comb(len(right) - sum(right), k) / math.comb(len(right), k)


def cons_at_k(answers: Sequence[Hashable], right: Sequence[bool], k: int) -> float:
    """Return the share of the subsets of k answers whose commonest is right. Answers that tie share the subset."""
    votes = defaultdict(list)
    for answer, is_right in zip(answers, right, strict=True):
        votes[answer].append(is_right)
    counts = tuple(sorted(map(len, votes.values())))
    return sum(
        sum(verdicts) / len(verdicts) * _chance_to_win(len(verdicts), counts, k)
        for verdicts in votes.values()
        if any(verdicts)
    )


@functools.lru_cache(maxsize=4096)
def _chance_to_win(times_given: int, counts: tuple[int, ...], k: int) -> float:
    """Return the chance that an answer given so many times wins the vote. Subsets are counted, and not listed."""
    others, chance = list(counts), 0.0
    others.remove(times_given)
    for votes in range(1, min(times_given, k) + 1):
        rest = k - votes
        logs = np.full((rest + 1, rest // votes + 1), -np.inf)  # of the ways to have so many other votes and ties
        logs[0, 0] = 0.0
        for count in others:
            before = logs.copy()
            for taken in range(1, min(count, votes, rest) + 1):
                ties = int(taken == votes)
                more = before[:-taken, : logs.shape[1] - ties] + math.log(math.comb(count, taken))
                logs[taken:, ties:] = np.logaddexp(logs[taken:, ties:], more)
        shares = np.exp(logs[rest] + math.log(math.comb(times_given, votes)) - math.log(math.comb(sum(counts), k)))
        chance += float((shares / np.arange(1, len(shares) + 1)).sum())
    return chance


def interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """Return an interval around the mean. It is Agresti and Coull's, which has a width even if all values are equal."""
    z, array = NormalDist().inv_cdf((1 + confidence) / 2), np.asarray(values, np.float64)
    low, high = (0.0, 1.0) if 0 <= array.min() <= array.max() <= 1 else (array.min(), array.max())
    points, weights = np.append(array, [low, high]), np.append(np.ones(len(array)), [z * z / 2] * 2)
    centre = np.average(points, weights=weights)
    width = z * math.sqrt(np.average((points - centre) ** 2, weights=weights) / weights.sum())
    return float(max(centre - width, low)), float(min(centre + width, high))
