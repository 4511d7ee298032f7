"""From the reward that an environment gave to the one that is trained on."""

from collections.abc import Sequence


def rescale(reward: float, source: Sequence[float] | None, target: Sequence[float]) -> float:
    """Clamp to the source range, and map that linearly onto the target range.

    Without a source range, 0 and 1 go to the ends of the target range, and nothing is clamped.
    """
    (low, high), (new_low, new_high) = source or (0.0, 1.0), target
    if source:
        reward = min(max(reward, low), high)
    return new_low + (reward - low) / (high - low) * (new_high - new_low)


def overlong_share(length: int, limit: int, fraction: float) -> float:
    """Return how far a length reaches into the last `fraction` of the limit: 0 before it, and 1 from the limit on."""
    buffer = limit * fraction
    return min(max((length - (limit - buffer)) / buffer, 0.0), 1.0) if buffer else 0.0


def differ(rewards: Sequence[float]) -> bool:
    """A group can teach something only if its rewards differ by more than rounding."""
    return len(rewards) > 1 and not at_least(min(rewards), max(rewards))


def at_least(reward: float, bound: float) -> bool:
    """This allows for the rounding of a few steps in float32, in which many graders compute, but never a millionth."""
    size = max(abs(reward), abs(bound))
    return reward >= bound - max(min(3e-7 * size, 1e-6), 1e-12 * size, 1e-12)
