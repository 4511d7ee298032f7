"""From rewards to advantages."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from rlx.algorithms.rewards import differ
from rlx.records import Floats

_CANCELLED = 1e-4


def group_advantages(rewards: Sequence[float], baseline: str, normalize: bool) -> list[float]:
    """Compare each reward with its group. Equal rewards give exact zeros, so their samples can be skipped."""
    if baseline == "none":
        return list(rewards)
    if not differ(rewards):
        return [0.0] * len(rewards)
    values = np.asarray(rewards, np.float64)
    advantages = values - values.mean()
    if baseline == "leave_one_out":
        advantages *= len(values) / (len(values) - 1)  # the same as subtracting the mean of the others
    if normalize:
        # The whole group's deviation, also under leave-one-out: that of the others is 0 for a lone success.
        advantages /= values.std(ddof=1) + 1e-6
    return advantages.tolist()


def whiten(advantages: Sequence[Floats]) -> list[Floats]:
    """Scale to mean 0 and variance 1 over all the tokens of a batch."""
    tokens = np.concatenate([np.empty(0), *advantages], dtype=np.float64)
    if not len(tokens) or not differ([tokens.min(), tokens.max()]):
        return [np.zeros_like(row) for row in advantages]
    mean, deviation = tokens.mean(), np.sqrt(max(tokens.var(), 1e-8))
    return [((row - mean) / deviation).astype(np.float32) for row in advantages]


def decoupled_advantages(
    rewards: Sequence[Mapping[str, float]], weights: Mapping[str, float], baseline: str, normalize: bool
) -> list[float]:
    """Compare, as GDPO does, each component of the reward among the episodes that have it, and then add them up."""
    totals = [0.0] * len(rewards)
    largest_term = 0.0
    for name, weight in weights.items():
        having_it = [index for index, components in enumerate(rewards) if name in components]
        advantages = group_advantages([rewards[index][name] for index in having_it], baseline, normalize)
        for index, advantage in zip(having_it, advantages, strict=True):
            totals[index] += weight * advantage
            largest_term = max(largest_term, abs(weight * advantage))
    # Components that cancel leave a remainder, which the division by the step's deviation would blow up.
    if all(abs(total) <= _CANCELLED * largest_term for total in totals):
        return [0.0] * len(rewards)
    return totals


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> tuple[Floats, Floats]:
    """Return the advantages and the returns of one episode's sampled tokens. The environment's are stepped over."""
    td_errors = (rewards + gamma * np.append(values[1:], 0.0) - values).tolist()
    backwards = itertools.accumulate(reversed(td_errors), lambda later, td_error: td_error + gamma * lam * later)
    advantages = np.array(list(backwards)[::-1], np.float32)
    return advantages, advantages + values
