"""Rewards for single turns. A turn's advantage compares the group's rewards-to-go from that turn on.

An episode's reward-to-go is its reward less what its earlier turns were given. One that has already ended keeps its
final reward, so without rewards for single turns every turn has the advantage of its episode.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rlx.records import TURN_REWARDS, Floats, Ints, Reward, ScoredEpisode, Trajectory

Compare = Callable[[Sequence[Trajectory]], Sequence[float]]  # from a group's episodes to the advantage of each


def rewards_to_go(trajectories: Sequence[Trajectory]) -> Iterator[tuple[int, list[Trajectory]]]:
    """Yield each turn that follows a rewarded one, with the group as it is scored from that turn on."""
    for turn in range(1, max((trajectory.turns for trajectory in trajectories), default=0)):
        if any(any(trajectory.turn_rewards[turn - 1 : turn]) for trajectory in trajectories):
            yield turn, [_from_turn(trajectory, turn) for trajectory in trajectories]


def turn_advantages(episodes: Sequence[ScoredEpisode], compare: Compare) -> list[list[float]]:
    """Return an advantage for each turn of a group's episodes. Their `advantage` is that of their first turn."""
    advantages = [[episode.advantage] * episode.trajectory.turns for episode in episodes]
    for turn, trajectories in rewards_to_go([episode.trajectory for episode in episodes]):
        for by_turn, advantage in zip(advantages, compare(trajectories), strict=True):
            by_turn[turn:] = [advantage] * len(by_turn[turn:])
    return advantages


def token_advantages(episode: ScoredEpisode) -> Floats:
    """Give each sampled token the advantage of its turn, or else that of its episode."""
    trajectory = episode.trajectory
    if not episode.turn_advantages:
        return np.full_like(trajectory.logprobs, episode.advantage)
    by_turn = np.array(episode.turn_advantages, np.float32)[list(trajectory.turn_order)]
    return np.repeat(by_turn, [length for length, _ in trajectory.turn_lengths])


def request_order(episode: ScoredEpisode) -> Ints | None:
    """Return the indices of the sampled tokens in the order of their requests, if the turns have advantages."""
    if not episode.turn_advantages:
        return None
    trajectory = episode.trajectory
    requests = np.repeat(trajectory.turn_order, [length for length, _ in trajectory.turn_lengths])
    return np.argsort(requests, kind="stable").astype(np.int32)


def _from_turn(trajectory: Trajectory, turn: int) -> Trajectory:
    if not trajectory.turn_rewards:
        return trajectory
    reward, earlier = trajectory.reward, math.fsum(trajectory.turn_rewards[:turn])
    components = {**reward.components, TURN_REWARDS: math.fsum(trajectory.turn_rewards[turn:])}
    return replace(trajectory, reward=Reward(reward.value - earlier, components, reward.info))
