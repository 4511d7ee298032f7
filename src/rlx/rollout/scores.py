"""Defines the rollout worker's view of the reward manager, and checks the rewards that a user's code returns."""

import enum
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsFloat

from rlx.records import Episode, Reward, Task

RewardResult = Reward | Exception | None  # of one entry of the rewards; None where that does not apply to the answer
RewardResults = Mapping[str, RewardResult]  # by the entry's name


class NoReward(enum.Enum):
    """This is the type of NO_REWARD, which `play` returns where the reward manager does all the scoring.

    None cannot say that, since it more often comes from a forgotten `return`, which must fail the episode.
    """

    NO_REWARD = enum.auto()


NO_REWARD = NoReward.NO_REWARD


class Rewards(Protocol):
    """This is the part of the reward manager that the rollouts call. The last method is for the driver."""

    async def grade_episode(self, task: Task, episode: Episode, env_reward: Reward | NoReward) -> RewardResults:
        """Score the entries that need only this episode, while the rest of its group is still being sampled."""

    async def grade_group(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResults]:
        """Score the entries that need the whole group."""

    async def combine(
        self, task: Task, episodes: Sequence[Episode], results: Sequence[RewardResults]
    ) -> list[Reward | Exception]:
        """Score the entries that no rollout worker has, and combine them with `results` into the final rewards."""


def checked_number(value: Any) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise ValueError(f"the reward is {value!r:.80}. Return a finite number for every answer.")
    return float(value)


def checked_reward(reward: Any) -> Reward:
    """Turn what a user's code returned into a Reward of plain, finite numbers, or raise ValueError."""
    if not isinstance(reward, Reward):
        return Reward(checked_number(reward))
    components = {str(name): checked_number(part) for name, part in reward.components.items()}
    return Reward(checked_number(reward.value), components, json.loads(json.dumps({**reward.info}, default=str)))
