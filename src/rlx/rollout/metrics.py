"""Metrics that describe rollouts."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean

from pydantic_core import to_json
from xxhash import xxh3_128_digest

from rlx.algorithms.rewards import at_least, differ
from rlx.records import Group, Metrics, Task

_BY_SUBSET = ("reward", "reward_floor", "length", "turns", "truncated", "failed_episodes", "skipped_prompts")


def problem_of(task: Task) -> bytes:
    """Return a key that copies of a problem share. Without an answer, anything in the row may tell two apart."""
    content = [task.messages, task.answer, task.tools] if task.messages and task.answer is not None else task.row
    return xxh3_128_digest(to_json([subsets_of(task), content]))


def subsets_of(task: Task) -> list[str]:
    """Return the subsets of the data that hold the task and have metrics of their own, as those name them."""
    return [f"env/{task.env}", f"benchmark/{task._benchmark}"] if task._benchmark else [f"env/{task.env}"]


def validation_metrics(groups: Sequence[Group], group_size: int) -> Metrics:
    """Each problem counts once, however many copies it has and however many of its episodes failed."""
    return _with_subsets("val", groups, partial(_describe_problems, group_size=group_size))


def floor_of(scored: Sequence[Sequence[float]], failed: Sequence[int]) -> float:
    """Return the mean reward over problems if each failed episode had earned the lowest reward seen, or 0 if lower."""
    lowest = min([0.0, *itertools.chain(*scored)])
    return fmean(fmean([*rewards, *[lowest] * count]) for rewards, count in zip(scored, failed, strict=True))


def _with_subsets(prefix: str, groups: Sequence[Group], describe: Callable[[Sequence[Group]], Metrics]) -> Metrics:
    metrics = describe(groups)
    by_subset = defaultdict(list)
    for group in groups:
        for subset in subsets_of(group.task):
            by_subset[subset].append(group)
    for subset, members in by_subset.items():
        figures = describe(members)
        metrics |= {f"{subset}/{name}": figures[name] for name in _BY_SUBSET if name in figures}
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


def figures_of(components: Mapping[str, float], length: int, turns: int, truncated: bool) -> Metrics:
    """Return the metrics of one episode, apart from its total reward."""
    rewards = {f"reward/{name}": value for name, value in components.items()}
    return rewards | {"length": length, "turns": turns, "truncated": truncated}


def thinking_figures(budget_hit: bool | None) -> Metrics:
    """Return the metric that an episode has only under generation.thinking_budget."""
    return {} if budget_hit is None else {"thinking_budget_hit": budget_hit}


def means(rows: Iterable[Metrics]) -> Metrics:
    """Return the mean of each metric over the rows that have it."""
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def _describe(groups: Sequence[Group]) -> Metrics:
    episodes = (
        {"reward": trajectory.reward.value}
        | figures_of(trajectory.reward.components, trajectory.generated_tokens, trajectory.turns, trajectory.truncated)
        | thinking_figures(trajectory.thinking_budget_hit)
        for group in groups
        for trajectory in group.trajectories
    )
    metrics = means(episodes) | {
        "too_long_prompts": sum(group.outcome == "too_long" for group in groups),
        "failed_episodes": sum(len(group.failures) for group in groups),
    }
    if skipped := sum(group.outcome == "skipped" for group in groups):
        metrics["skipped_prompts"] = skipped
    return metrics


def _describe_problems(groups: Sequence[Group], group_size: int) -> Metrics:
    copies = defaultdict(list)
    for group in groups:
        if group.outcome != "too_long":
            copies[problem_of(group.task)].append(group)
    counts = {name: value for name, value in _describe(groups).items() if name.endswith(("_prompts", "_episodes"))}
    metrics = means(map(_describe, copies.values())) | counts
    scored = [[each.reward.value for group in same for each in group.trajectories] for same in copies.values()]
    left_out = [sum(group_size - len(group.trajectories) for group in same) for same in copies.values()]
    return metrics | ({"reward_floor": floor_of(scored, left_out)} if any(left_out) else {})


def training_metrics(groups: Sequence[Group], version: int) -> Metrics:
    """These cover all that was played, since without the filtered groups the reward would hover near a half."""
    played = [group for group in groups if group.trajectories]
    rewards = [[trajectory.reward.value for trajectory in group.trajectories] for group in played]
    judged = [[trajectory.reward.judged_value for trajectory in group.trajectories] for group in played]
    trajectories = [trajectory for group in played for trajectory in group.trajectories]
    trained = [trajectory for group in played if group.outcome == "scored" for trajectory in group.trajectories]
    tokens = sum(trajectory.generated_tokens for trajectory in trajectories)
    negative_logprob = -sum(float(trajectory.logprobs.sum(dtype=float)) for trajectory in trajectories)
    staleness = [version - int(trajectory.versions.min(initial=version)) for trajectory in trained]
    compared = [group for group in rewards if len(group) > 1]
    uniform = {"train/groups_uniform": fmean(not differ(group) for group in compared)} if compared else {}
    return (
        _with_subsets("train", groups, _describe)
        | uniform
        | {
            "train/reward_min": min(map(min, rewards)),
            "train/entropy": negative_logprob
            / max(tokens, 1),  # an unbiased estimate, which covers skipped samples too
            "train/groups_all_right": fmean(at_least(min(group), 1) for group in judged),
            "train/groups_all_wrong": fmean(at_least(0, max(group)) for group in judged),
            "train/filtered_groups": sum(group.outcome == "filtered" for group in groups),
            "train/staleness_max": max(staleness),
            "train/staleness_mean": fmean(staleness),
            "train/epoch": groups[-1].epoch,
            "tokens/generated": tokens + sum(group.discarded_tokens for group in groups),
        }
    )
