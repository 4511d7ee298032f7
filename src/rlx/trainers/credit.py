"""Who gets credit for what: from the groups of a step to one advantage for each trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlx.algorithms.advantages import group_advantages
from rlx.algorithms.rewards import differ, overlong_share, rescale
from rlx.config.algorithms import GrpoConfig
from rlx.records import Group, Trajectory


@dataclass
class Credit:
    group: Group
    trajectory: Trajectory
    shaped_reward: float
    advantage: float = 0.0
    counted: bool = True  # in its group's baseline and in the loss


def worth_training(config: GrpoConfig, group: Group) -> bool:
    """Dynamic sampling looks at unshaped rewards: a length penalty would make an all-wrong group look useful."""
    counted = [trajectory for trajectory in group.trajectories if _counts(config, trajectory)]
    return not config.dynamic_sampling or differ([_scaled(config, trajectory) for trajectory in counted])


def assign_credit(config: GrpoConfig, groups: Sequence[Group], max_new_tokens: int) -> list[Credit]:
    credits: list[Credit] = []
    for group in (group for group in groups if group.outcome == "trained"):
        counted = []
        for trajectory in group.trajectories:
            overlong = overlong_share(trajectory.generated_tokens, max_new_tokens, config.overlong_fraction)
            reward = _scaled(config, trajectory) - config.overlong_penalty * overlong
            credits.append(Credit(group, trajectory, reward, counted=_counts(config, trajectory)))
            counted += credits[-1:] * credits[-1].counted
        rewards = [credit.shaped_reward for credit in counted]
        advantages = group_advantages(rewards, config.baseline, config.advantage_normalization == "group")
        for credit, advantage in zip(counted, advantages, strict=True):
            credit.advantage = advantage
    return credits


def _counts(config: GrpoConfig, trajectory: Trajectory) -> bool:
    return not (config.mask_truncated and trajectory.truncated)


def _scaled(config: GrpoConfig, trajectory: Trajectory) -> float:
    reward, target = trajectory.reward.value, config.reward_target_range
    return rescale(reward, config.reward_source_range, target) if target else reward
