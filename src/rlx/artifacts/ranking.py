"""Which step of a run is the best."""

from typing import NamedTuple

from rlx.records import Metrics


class StepScore(NamedTuple):
    """A step's score is the key by which checkpoints are compared, and greater is better.

    The episodes that failed may be just the hard ones, so a validation without failures beats any with some.
    """

    has_value: bool
    has_no_failures: bool
    value: float


def rank_of(metrics: Metrics, name: str, mode: str) -> StepScore:
    if name not in metrics:
        return StepScore(False, False, 0.0)
    value = -metrics[name] if mode == "min" else metrics.get(f"{name}_floor", metrics[name])
    return StepScore(True, not failures_behind(metrics, name), value)


def failures_behind(metrics: Metrics, name: str) -> int:
    """Return how many episodes of the validation behind this metric failed."""
    if not name.startswith("val/"):
        return 0
    of_env = metrics.get(f"{name.rpartition('/')[0]}/failed_episodes")
    return int(metrics.get("val/failed_episodes", 0) if of_env is None else of_env)
