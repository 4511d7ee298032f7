"""Turns the played episodes of a task into a group, with the rewards that only the driver can give."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from rlx.chat.format import ChatFormat
from rlx.config.sections import RolloutConfig
from rlx.errors import UserError
from rlx.records import TURN_REWARDS, Episode, Group, Reward, Sampling, Split, Task, Trajectory
from rlx.rollout.causes import cause_of, safe_text
from rlx.rollout.scores import RewardResults, Rewards
from rlx.rollout.transcript import Transcript

log = logging.getLogger(__name__)

FAILURE_KIND = "failure_kind"  # an attribute of a log record, by which the driver shows each kind only once


@dataclass(frozen=True)
class Assignment:
    """An assignment is a group to play."""

    task: Task
    epoch: int
    size: int
    sampling: Sampling
    seed: int
    step: int = 0  # the training steps that are done
    split: Split = "train"


@dataclass(frozen=True)
class Graded:
    """This is an episode that was played to its end, with the results of the graders that were beside it."""

    episode: Episode
    results: RewardResults


@dataclass(frozen=True)
class Failed:
    """This is an episode that failed, in its environment or in a reward."""

    cause: str
    episode: Episode | None = None  # if it has any turns, which rollout.failure_reward trains on all the same


Played = list[Graded | Failed] | Group  # the episodes in order, or a group that was skipped or too long


class Player(Protocol):
    """A player is the rollout worker in this process, or the pool of those in other processes."""

    async def play(self, assignment: Assignment) -> Played: ...

    def waits(self) -> str:
        """Describe what the episodes in progress wait for, for the report of a stall."""


class FailureLog:
    """This shows each kind of failure in full, once for each environment. The ledger lists them all."""

    def __init__(self) -> None:
        self._reported: set[tuple[str, str, str]] = set()

    def report(self, task: Task, error: BaseException) -> str:
        """Return the cause in one line."""
        cause = cause_of(error)
        kind = (task.env, task._env_name, cause.kind)
        if kind not in self._reported:
            self._reported.add(kind)
            row = safe_text(repr(task.row))
            message = "An episode failed on %s\nrow: %s\n%s"
            log.warning(message, task.origin, row, cause.details, extra={FAILURE_KIND: kind})
        return cause.summary


class GroupPlayer:
    """This is the driver's side of the rollouts. It has a group's episodes played, and completes their rewards."""

    def __init__(self, player: Player, chat_format: ChatFormat, config: RolloutConfig, rewards: Rewards) -> None:
        self._player = player
        self._chat_format = chat_format
        self._config = config
        self._rewards = rewards
        self._failures = FailureLog()

    def waits(self) -> str:
        return self._player.waits()

    def fits(self, task: Task) -> bool:
        """Tell whether the task's prompt leaves room for an answer. What its environment adds shows only in play."""
        if not task.messages:
            return True
        try:
            prompt = Transcript(self._chat_format).prompt(task.messages)
        except (UserError, ValueError) as error:
            raise UserError(f"{task.origin}: {error}") from None
        return len(prompt.token_ids) < self._chat_format.tokenizer.max_seq_len

    async def play_group(
        self, task: Task, epoch: int, size: int, sampling: Sampling, seed: int, *, step: int = 0, split: Split = "train"
    ) -> Group:
        played = await self._player.play(Assignment(task, epoch, size, sampling, seed, step, split))
        if isinstance(played, Group):
            return replace(played, task=task)
        graded = [each for each in played if isinstance(each, Graded)]
        scored = iter(await self._scored(task, graded) if graded else ())
        return self._group_of(task, epoch, [next(scored) if isinstance(each, Graded) else each for each in played])

    async def _scored(self, task: Task, graded: Sequence[Graded]) -> list[Trajectory | Failed]:
        episodes = [each.episode for each in graded]
        rewards = await self._rewards.combine(task, episodes, [each.results for each in graded])
        has_turn_rewards = any(episode.turn_rewards for episode in episodes)
        outcomes: list[Trajectory | Failed] = []
        for episode, reward in zip(episodes, rewards, strict=True):
            if isinstance(reward, Reward):
                outcomes.append(episode.scored(_with_turn_rewards(reward, episode) if has_turn_rewards else reward))
            else:
                outcomes.append(Failed(self._failures.report(task, reward), episode))
        return outcomes

    def _group_of(self, task: Task, epoch: int, outcomes: Sequence[Trajectory | Failed]) -> Group:
        trajectories = []
        failures = []
        for outcome in outcomes:
            if isinstance(outcome, Trajectory):
                trajectories.append(outcome)
                continue
            failures.append(outcome.cause)
            if outcome.episode and self._config.failure_reward is not None:
                reward = Reward(self._config.failure_reward, info={"failure": outcome.cause})
                trajectories.append(replace(outcome.episode, turn_rewards=()).scored(reward))  # all that it gets
        return Group(task, epoch, "scored" if trajectories else "failed", trajectories, failures)


def _with_turn_rewards(reward: Reward, episode: Episode) -> Reward:
    total = math.fsum(episode.turn_rewards)
    return Reward(reward.value + total, {**reward.components, TURN_REWARDS: total}, reward.info)
