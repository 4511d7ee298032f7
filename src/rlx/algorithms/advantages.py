"""From rewards to advantages."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from rlx.algorithms.rewards import differ
from rlx.records import Floats

_CANCELLED = 1e-4


def group_advantages(rewards: Sequence[float], baseline: str, normalize: bool) -> list[float]:
    """Each reward against the others of its group. Equal rewards give exact zeros, so their samples can be skipped."""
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
    """To mean 0 and variance 1 over all the tokens of a batch."""
    tokens = np.concatenate([np.empty(0), *advantages], dtype=np.float64)
    if not len(tokens) or not differ([tokens.min(), tokens.max()]):
        return [np.zeros_like(row) for row in advantages]
    mean, deviation = tokens.mean(), np.sqrt(max(tokens.var(), 1e-8))
    return [((row - mean) / deviation).astype(np.float32) for row in advantages]


def decoupled_advantages(
    parts: Sequence[Mapping[str, float]], weights: Mapping[str, float], baseline: str, normalize: bool
) -> list[float]:
    """GDPO: each part of the reward is compared among the episodes that have it, and only then are they added."""
    totals, largest = [0.0] * len(parts), 0.0
    for name, weight in weights.items():
        having = [index for index, own in enumerate(parts) if name in own]
        advantages = group_advantages([parts[index][name] for index in having], baseline, normalize)
        for index, advantage in zip(having, advantages, strict=True):
            totals[index] += weight * advantage
            largest = max(largest, abs(weight * advantage))
    # Parts that cancel leave a remainder, which the division by the step's deviation would blow up.
    return totals if any(abs(total) > _CANCELLED * largest for total in totals) else [0.0] * len(parts)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> tuple[Floats, Floats]:
    """The advantages and the returns of one episode's sampled tokens. What the environment wrote is stepped over."""
    surprises = rewards + gamma * np.append(values[1:], 0.0) - values
    backwards = itertools.accumulate(surprises[::-1].tolist(), lambda later, own: own + gamma * lam * later)
    advantages = np.array(list(backwards)[::-1], np.float32)
    return advantages, advantages + values
