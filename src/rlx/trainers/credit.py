"""Who gets credit for what: from the groups of a step to one advantage for each trajectory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import stdev

from rlx.algorithms.advantages import decoupled_advantages, group_advantages
from rlx.algorithms.rewards import differ, overlong_share, rescale
from rlx.config.algorithms import GrpoConfig
from rlx.records import Group, Reward, Task, Trajectory


@dataclass
class Credit:
    group: Group
    trajectory: Trajectory
    shaped_reward: float
    advantage: float = 0.0
    counted: bool = True  # in its group's baseline and in the loss


_PENALTY = ""  # no part of the user's has this name

Weigh = Callable[[Task, Iterable[str]], Mapping[str, float]]  # the weights of the parts of a task's reward


def worth_training(config: GrpoConfig, weigh: Weigh, group: Group) -> bool:
    """Dynamic sampling looks at unshaped rewards: a length penalty would make an all-wrong group look useful."""
    if not config.dynamic_sampling:
        return True
    rewards = [trajectory.reward for trajectory in group.trajectories if _counts(config, trajectory)]
    if config.combine_rewards == "gdpo":
        weights = _weights(weigh, group)
        return any(decoupled_advantages(_parts(config, rewards, weights), weights, "mean", normalize=True))
    return differ([_scaled(config, reward.value) for reward in rewards])


def assign_credit(config: GrpoConfig, groups: Sequence[Group], max_new_tokens: int, weigh: Weigh) -> list[Credit]:
    credits: list[Credit] = []
    for group in (group for group in groups if group.outcome == "trained"):
        members = []
        for trajectory in group.trajectories:
            overlong = _overlong_share(config, trajectory, max_new_tokens)
            reward = _scaled(config, trajectory.reward.value) - config.overlong_penalty * overlong
            members.append(Credit(group, trajectory, reward, counted=_counts(config, trajectory)))
        counted = [credit for credit in members if credit.counted]
        for credit, advantage in zip(counted, _advantages(config, counted, _weights(weigh, group)), strict=True):
            credit.advantage = advantage
        credits += members
    if config.combine_rewards == "gdpo" and config.advantage_normalization == "group":
        # So that their size does not grow with the number of parts. Their mean is 0 already.
        advantages = [credit.advantage for credit in credits if credit.counted]
        deviation = stdev(advantages) if differ(advantages) else 1.0
        for credit in credits:
            credit.advantage /= deviation
    return credits


def _overlong_share(config: GrpoConfig, trajectory: Trajectory, max_new_tokens: int) -> float:
    """The turn that came nearest to its limit decides. A sum would punish more turns, and a mean reward padding."""
    lengths = trajectory.turn_lengths
    if config.overlong_scope == "episode" or not lengths:
        lengths = [(trajectory.generated_tokens, max_new_tokens)]
    return max(overlong_share(length, limit, config.overlong_fraction) for length, limit in lengths)


def _weights(weigh: Weigh, group: Group) -> Mapping[str, float]:
    return weigh(group.task, {name for trajectory in group.trajectories for name in trajectory.reward.components})


def _advantages(config: GrpoConfig, group: list[Credit], weights: Mapping[str, float]) -> list[float]:
    normalize = config.advantage_normalization == "group"
    if config.combine_rewards == "sum":
        return group_advantages([credit.shaped_reward for credit in group], config.baseline, normalize)
    parts = _parts(config, [credit.trajectory.reward for credit in group], weights)
    for part, credit in zip(parts, group, strict=True):  # the length penalty is one more part
        part[_PENALTY] = credit.shaped_reward - _scaled(config, credit.trajectory.reward.value)
    return decoupled_advantages(parts, {**weights, _PENALTY: 1.0}, config.baseline, normalize)


def _parts(config: GrpoConfig, rewards: list[Reward], weights: Mapping[str, float]) -> list[dict[str, float]]:
    """The fixed reward of a failed episode stands for each of its parts."""
    parts = [reward.components or dict.fromkeys(weights, reward.value) for reward in rewards]
    return [{name: _scaled(config, value) for name, value in part.items()} for part in parts]


def _counts(config: GrpoConfig, trajectory: Trajectory) -> bool:
    return not (config.mask_truncated and trajectory.truncated)


def _scaled(config: GrpoConfig, reward: float) -> float:
    target = config.reward_target_range
    return rescale(reward, config.reward_source_range, target) if target else reward
