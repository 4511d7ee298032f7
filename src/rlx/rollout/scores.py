"""What episodes ask of the run's rewards, and what counts as a reward."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsFloat

from rlx.records import Reward, Task, Trajectory

Verdict = Reward | Exception | None  # of one part of the reward; None where it does not apply
Verdicts = Mapping[str, Verdict]  # by the part's name


class Rewards(Protocol):
    async def grade_episode(self, task: Task, trajectory: Trajectory) -> Verdicts:
        """The parts that need only this episode, which can be graded while its group is still being sampled."""

    async def grade_group(
        self, task: Task, trajectories: Sequence[Trajectory], verdicts: Sequence[Verdicts]
    ) -> list[Reward | Exception]:
        """The final rewards, from those verdicts and from the parts that see the whole group."""


def checked_reward(reward: Any) -> Reward:
    """A reward of plain, finite numbers from what a user's code returned. Raises ValueError for anything else."""

    def number(value: Any) -> float:
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"the reward is {value!r:.80}. Return a finite number for every answer.")
        return float(value)

    if not isinstance(reward, Reward):
        return Reward(number(reward))
    components = {str(name): number(part) for name, part in reward.components.items()}
    return Reward(number(reward.value), components, json.loads(json.dumps({**reward.info}, default=str)))
