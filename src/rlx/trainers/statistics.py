"""Metrics that describe rollouts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from rlx.algorithms.rewards import differ
from rlx.records import Group, Metrics

_BY_ENV = ("reward", "length", "turns", "truncated", "failed_episodes")


def episode_metrics(prefix: str, groups: Sequence[Group]) -> Metrics:
    """Over all that was played, filtered groups too: without them the reward would hover near a half."""
    metrics = _describe(groups)
    for env in dict.fromkeys(group.task.env for group in groups):
        own = _describe([group for group in groups if group.task.env == env])
        metrics |= {f"env/{env}/{name}": own[name] for name in _BY_ENV if name in own}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def figures_of(components: Mapping[str, float], length: int, turns: int, truncated: bool) -> Metrics:
    """Of one episode, beside its reward."""
    rewards = {f"reward/{name}": value for name, value in components.items()}
    return rewards | {"length": length, "turns": turns, "truncated": truncated}


def means(rows: Iterable[Metrics]) -> Metrics:
    """Each over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _describe(groups: Sequence[Group]) -> Metrics:
    episodes = (
        {"reward": own.reward.value} | figures_of(own.reward.components, own.generated_tokens, own.turns, own.truncated)
        for group in groups
        for own in group.trajectories
    )
    return means(episodes) | {
        "too_long_prompts": sum(group.outcome == "too_long" for group in groups),
        "failed_episodes": sum(len(group.failures) for group in groups),
    }


def training_metrics(groups: Sequence[Group], version: int) -> Metrics:
    played = [group for group in groups if group.trajectories]
    rewards = [[trajectory.reward.value for trajectory in group.trajectories] for group in played]
    trajectories = [trajectory for group in played for trajectory in group.trajectories]
    trained = [trajectory for group in played if group.outcome == "trained" for trajectory in group.trajectories]
    tokens = sum(trajectory.generated_tokens for trajectory in trajectories)
    surprise = -sum(float(trajectory.logprobs.sum(dtype=float)) for trajectory in trajectories)
    staleness = [version - int(trajectory.versions.min(initial=version)) for trajectory in trained]
    compared = [group for group in rewards if len(group) > 1]
    uniform = {"train/groups_uniform": fmean(not differ(group) for group in compared)} if compared else {}
    return (
        episode_metrics("train", groups)
        | uniform
        | {
            "train/entropy": surprise / max(tokens, 1),  # an unbiased estimate, which covers skipped samples too
            "train/groups_all_right": fmean(min(group) >= 1 for group in rewards),
            "train/groups_all_wrong": fmean(max(group) <= 0 for group in rewards),
            "train/filtered_groups": sum(group.outcome == "filtered" for group in groups),
            "train/staleness_max": max(staleness),
            "train/staleness_mean": fmean(staleness),
            "train/epoch": groups[-1].epoch,
            "tokens/generated": tokens,
        }
    )
