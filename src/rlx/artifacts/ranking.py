"""Which step of a run is the best."""

from typing import NamedTuple

from rlx.records import Metrics


class Rank(NamedTuple):
    """Greater is better. The episodes that failed may be just the hard ones, so any whole validation comes first."""

    has_figure: bool
    is_whole: bool
    figure: float


def rank_of(metrics: Metrics, name: str, mode: str) -> Rank:
    if name not in metrics:
        return Rank(False, False, 0.0)
    figure = -metrics[name] if mode == "min" else metrics.get(f"{name}_floor", metrics[name])
    return Rank(True, not failures_behind(metrics, name), figure)


def failures_behind(metrics: Metrics, name: str) -> int:
    """How many episodes of the validation behind this metric failed."""
    if not name.startswith("val/"):
        return 0
    of_env = metrics.get(f"{name.rpartition('/')[0]}/failed_episodes")
    return int(metrics.get("val/failed_episodes", 0) if of_env is None else of_env)
