"""Which step of a run is the best."""

import re
from typing import NamedTuple

from rlx.artifacts.comparison.table import counted
from rlx.records import Metrics

# The others under val/, such as a held-out loss, rest on no episode.
_OF_SAMPLED_ANSWERS = re.compile(
    r"val/reward/.+|val/(.+/)?"
    r"(reward(_floor)?|length|turns|truncated|failed_episodes|teacher_kl|thinking_budget_hit|(pass|cons)@\d+)"
)


class StepScore(NamedTuple):
    """A step's score is the key by which checkpoints are compared, and greater is better.

    The episodes that failed may be just the hard ones, so a validation without failures beats any with some.
    Skipped tasks lower the floor instead, and count as failures for a metric that has none.
    """

    has_value: bool
    has_no_failures: bool
    value: float


def rank_of(metrics: Metrics, name: str, mode: str) -> StepScore:
    if name not in metrics:
        return StepScore(False, False, 0.0)
    has_floor = mode != "min" and f"{name}_floor" in metrics
    value = -metrics[name] if mode == "min" else metrics[f"{name}_floor" if has_floor else name]
    is_incomplete = failures_behind(metrics, name) or (skips_behind(metrics, name) and not has_floor)
    return StepScore(True, not is_incomplete, value)


def failures_behind(metrics: Metrics, name: str) -> int:
    """Return how many episodes of the validation behind this metric failed."""
    return _count_behind(metrics, name, "failed_episodes")


def skips_behind(metrics: Metrics, name: str) -> int:
    """Return how many prompts of the validation behind this metric the environment skipped."""
    return _count_behind(metrics, name, "skipped_prompts")


def left_out_of(metrics: Metrics, name: str) -> str:
    """Name the failed episodes and the skipped prompts that this metric leaves out. Without any, the text is empty."""
    counts = {"failed episode": failures_behind(metrics, name), "skipped prompt": skips_behind(metrics, name)}
    return " and ".join(counted(count, what) for what, count in counts.items() if count)


def _count_behind(metrics: Metrics, name: str, count: str) -> int:
    if not _OF_SAMPLED_ANSWERS.fullmatch(name):
        return 0
    subset = name.rpartition("/")[0]
    has_own_counts = f"{subset}/failed_episodes" in metrics  # skipped_prompts is absent where there are none
    return int(metrics.get(f"{subset if has_own_counts else 'val'}/{count}", 0))
