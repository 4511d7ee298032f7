"""Turns the groups of a step into one advantage for each episode: reward shaping, baselines and normalisation."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import stdev
from typing import Protocol

from rlx.algorithms.advantages import decoupled_advantages, group_advantages
from rlx.algorithms.rewards import differ, overlong_share, rescale
from rlx.algorithms.turns import rewards_to_go, token_advantages, turn_advantages
from rlx.config.algorithms import GrpoConfig
from rlx.errors import BeforeUpdateError
from rlx.records import TURN_REWARDS, Group, Reward, ScoredEpisode, ScoredGroup, Task, Trajectory

_LENGTH_PENALTY = ""  # its name among the components of a reward, which no component of the user's can have

# From a task and the names of its reward's components to the weight of each.
ComponentWeights = Callable[[Task, Iterable[str]], Mapping[str, float]]


class AdvantageFunction(Protocol):
    """This is the user's function. Its figures describe whole episodes, so those for rewards-to-go are not kept."""

    def __call__(self, group: ScoredGroup, *, keep_figures: bool) -> list[float]: ...


def passes_dynamic_sampling(config: GrpoConfig, component_weights_of: ComponentWeights, group: Group) -> bool:
    """Dynamic sampling looks at unshaped rewards, since a length penalty would make an all-wrong group look useful."""
    if not config.dynamic_sampling:
        return True
    included = [trajectory for trajectory in group.trajectories if not _is_excluded(config, trajectory)]
    by_turn = itertools.chain([included], (trajectories for _, trajectories in rewards_to_go(included)))
    return any(_rewards_differ(config, component_weights_of, replace(group, trajectories=each)) for each in by_turn)


def _rewards_differ(config: GrpoConfig, component_weights_of: ComponentWeights, group: Group) -> bool:
    rewards = [trajectory.reward for trajectory in group.trajectories]
    if config.combine_rewards == "gdpo":
        weights = _weights_of(group, component_weights_of)
        return any(decoupled_advantages(_components(config, rewards, weights), weights, "mean", normalize=True))
    return differ([_rescaled(config, reward.value) for reward in rewards])


def episode_advantages(
    config: GrpoConfig,
    groups: Sequence[Group],
    max_new_tokens: int,
    component_weights_of: ComponentWeights,
    plugin_advantage: AdvantageFunction | None = None,
) -> list[ScoredEpisode]:
    """Return the episodes of the groups that are trained on, each with its shaped reward and its advantage.

    `plugin_advantage` is the user's function, which takes the place of the baseline and of the group's deviation.
    """
    episodes: list[ScoredEpisode] = []
    for group in groups:
        if group.outcome != "scored":
            continue
        members = [
            _shaped(config, group, trajectory, _length_penalty(config, trajectory, max_new_tokens))
            for trajectory in group.trajectories
        ]
        included = [episode for episode in members if not episode.excluded]
        weights = _weights_of(group, component_weights_of)
        compare = partial(_within_group, config, weights=weights, plugin_advantage=plugin_advantage)
        for episode, advantage in zip(included, compare(included), strict=True):
            episode.advantage = advantage
        _add_turn_advantages(config, included, max_new_tokens, partial(compare, keep_figures=False))
        episodes += members

    if config.combine_rewards == "gdpo" and config.advantage_normalization == "group":
        # This keeps their size from growing with the number of components. Their mean is 0 already.
        advantages = [episode.advantage for episode in episodes if not episode.excluded]
        deviation = stdev(advantages) if differ(advantages) else 1.0
        for episode in episodes:
            episode.advantage /= deviation
            episode.turn_advantages = [advantage / deviation for advantage in episode.turn_advantages]
    for episode in episodes:
        if episode.turn_advantages and episode.trajectory.generated_tokens:
            episode.advantage = float(token_advantages(episode).mean())
    return episodes


def _add_turn_advantages(
    config: GrpoConfig,
    episodes: list[ScoredEpisode],
    max_new_tokens: int,
    compare: Callable[[list[ScoredEpisode]], list[float]],
) -> None:
    """Rewards-to-go are shaped and compared just as the rewards of whole episodes are."""
    if not any(episode.trajectory.turn_rewards for episode in episodes):
        return
    if config.loss == "gspo":
        raise BeforeUpdateError(
            "chat.reward gives each turn its own advantage, and algorithm.loss=gspo has one ratio for all of them. "
            "Choose another loss, or add those rewards to what `play` returns."
        )

    penalties = [_length_penalty(config, episode.trajectory, max_new_tokens) for episode in episodes]

    def compare_shaped(trajectories: Sequence[Trajectory]) -> list[float]:
        with_penalties = zip(trajectories, penalties, strict=True)
        return compare([_shaped(config, episodes[0].group, each, penalty) for each, penalty in with_penalties])

    for episode, advantages in zip(episodes, turn_advantages(episodes, compare_shaped), strict=True):
        episode.turn_advantages = advantages


def _shaped(config: GrpoConfig, group: Group, trajectory: Trajectory, length_penalty: float) -> ScoredEpisode:
    shaped_reward = _rescaled(config, trajectory.reward.value) - length_penalty
    return ScoredEpisode(group, trajectory, shaped_reward, excluded=_is_excluded(config, trajectory))


def _length_penalty(config: GrpoConfig, trajectory: Trajectory, max_new_tokens: int) -> float:
    """The turn that came nearest to its limit decides. A sum would punish more turns, and a mean reward padding."""
    if not config.overlong_fraction:
        return 0.0
    lengths = trajectory.turn_lengths
    if config.overlong_scope == "episode" or not lengths:
        lengths = [(trajectory.generated_tokens, max_new_tokens)]
    share = max(overlong_share(length, limit, config.overlong_fraction) for length, limit in lengths)
    return config.overlong_penalty * share


def _weights_of(group: Group, component_weights_of: ComponentWeights) -> Mapping[str, float]:
    names = {name for trajectory in group.trajectories for name in trajectory.reward.components}
    weights = component_weights_of(group.task, names)
    return {**weights, TURN_REWARDS: 1.0} if TURN_REWARDS in names else weights


def _within_group(
    config: GrpoConfig,
    episodes: list[ScoredEpisode],
    weights: Mapping[str, float],
    plugin_advantage: AdvantageFunction | None,
    keep_figures: bool = True,
) -> list[float]:
    if plugin_advantage and episodes:
        unshaped = ScoredGroup.of(episodes[0].group.task, [episode.trajectory for episode in episodes])
        shaped = replace(unshaped, rewards=[episode.shaped_reward for episode in episodes])
        return plugin_advantage(shaped, keep_figures=keep_figures)
    normalize = config.advantage_normalization == "group"
    if config.combine_rewards == "sum":
        return group_advantages([episode.shaped_reward for episode in episodes], config.baseline, normalize)
    rewards = _components(config, [episode.trajectory.reward for episode in episodes], weights)
    for components, episode in zip(rewards, episodes, strict=True):
        components[_LENGTH_PENALTY] = episode.shaped_reward - _rescaled(config, episode.trajectory.reward.value)
    return decoupled_advantages(rewards, {**weights, _LENGTH_PENALTY: 1.0}, config.baseline, normalize)


def _components(config: GrpoConfig, rewards: list[Reward], weights: Mapping[str, float]) -> list[dict[str, float]]:
    """Return each reward's rescaled components. The fixed reward of a failed episode stands for each of them."""
    rescaled = []
    for reward in rewards:
        components = reward.components or dict.fromkeys(weights, reward.value)
        rescaled.append({name: _rescaled(config, value) for name, value in components.items()})
    return rescaled


def _is_excluded(config: GrpoConfig, trajectory: Trajectory) -> bool:
    return config.mask_truncated and trajectory.truncated


def _rescaled(config: GrpoConfig, reward: float) -> float:
    target = config.reward_target_range
    return rescale(reward, config.reward_source_range, target) if target else reward
