"""Plays the episodes of a group. A failure is retried and reported, and never taken for a wrong answer."""

import asyncio
import hashlib
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from rlx.chat.format import ChatFormat
from rlx.config.sections import RolloutConfig
from rlx.errors import RunError, Skip, UserError
from rlx.generation.base import Sampler
from rlx.process import progress
from rlx.process.concurrency import gather
from rlx.records import (
    TURN_REWARDS,
    Completion,
    Episode,
    Group,
    GroupMember,
    Request,
    Reward,
    Sampling,
    Split,
    Task,
    Trajectory,
)
from rlx.rollout.causes import cause_of, safe_text
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation, PromptTooLongError
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.scores import NO_REWARD, NoReward, RewardResults, Rewards, checked_reward
from rlx.rollout.transcript import Transcript
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

Play = Callable[[Task, Chat], Awaitable[float | Reward | NoReward]]


@dataclass(frozen=True)
class _Finished:
    """This is an episode that the environment played to its end."""

    episode: Episode
    env_reward: Reward | NoReward


@dataclass(frozen=True)
class _Failed:
    """This is an episode that failed, in its environment or in a reward."""

    cause: str
    trajectory: Trajectory | None = None  # with rollout.failure_reward, it is trained on all the same


@dataclass(frozen=True)
class _Skipped:
    """This is an episode whose environment raised Skip."""

    reason: str
    generated_tokens: int


class RolloutWorker:
    """The worker plays the episodes of a group in their environment, and has the reward manager score them."""

    def __init__(
        self,
        play: Play,
        engine: Sampler,
        chat_format: ChatFormat,
        endpoint: Endpoint,
        config: RolloutConfig,
        rewards: Rewards,
    ) -> None:
        self._play = play
        self._engine = engine
        self._chat_format = chat_format
        self._endpoint = endpoint
        self._config = config
        self._rewards = rewards
        self._reported: set[tuple[str, str, str]] = set()
        self._playing: dict[Conversation, Task] = {}  # the oldest first

    def waits(self) -> str:
        """Describe what the episodes in progress wait for, for the report of a stall."""
        asking = sum(conversation.asking > 0 for conversation in self._playing)
        oldest = next((f" The oldest is on {task.origin}." for task in self._playing.values()), "")
        return f"{asking} episodes wait for an engine, and {len(self._playing) - asking} for their environment.{oldest}"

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
        group_id = secrets.token_hex(8)
        # These four are keyed by an episode's index in the group.
        episodes: dict[int, Episode] = {}
        results: dict[int, RewardResults] = {}
        outcomes: dict[int, Trajectory | _Failed] = {}
        skipped: dict[int, _Skipped] = {}

        async def play_and_grade(index: int) -> None:
            member = GroupMember(group_id, size, index)
            episode_seed = derive_seed(seed, epoch, task.id, index)
            played = await self._play_with_retries(task, member, sampling, episode_seed, step, split)
            if isinstance(played, _Skipped):  # the others go on, or timing would decide what an engine batches
                skipped[index] = played
            elif isinstance(played, _Failed):
                outcomes[index] = played
            else:
                episodes[index] = played.episode
                results[index] = await self._rewards.grade_episode(task, played.episode, played.env_reward)

        try:
            await gather(*map(play_and_grade, range(size)))
        except PromptTooLongError:
            return Group(task, epoch, "too_long")
        if skipped:  # the whole group, since those that are left would be no fair sample of the model's answers
            failures = [outcome.cause for _, outcome in sorted(outcomes.items()) if isinstance(outcome, _Failed)]
            discarded: list[Episode | _Skipped] = [*episodes.values(), *skipped.values()]
            tokens = sum(each.generated_tokens for each in discarded)
            reason = skipped[min(skipped)].reason
            return Group(task, epoch, "skipped", failures=failures, skip_reason=reason, discarded_tokens=tokens)
        has_turn_rewards = any(episode.turn_rewards for episode in episodes.values())
        if finished := sorted(episodes):
            rewards = await self._rewards.grade_group(
                task, [episodes[index] for index in finished], [results[index] for index in finished]
            )
            for index, reward in zip(finished, rewards, strict=True):
                if isinstance(reward, Reward):
                    total = _with_turn_rewards(reward, episodes[index]) if has_turn_rewards else reward
                    outcomes[index] = episodes[index].scored(total)
                else:
                    outcomes[index] = self._with_failure_reward(self._report(task, reward), episodes[index])
        return _group_of(task, epoch, [outcomes[index] for index in range(size)])

    def _with_failure_reward(self, cause: str, episode: Episode) -> _Failed:
        if self._config.failure_reward is None:
            return _Failed(cause)
        episode = replace(episode, turn_rewards=())  # the fixed reward is all that it gets
        return _Failed(cause, episode.scored(Reward(self._config.failure_reward, info={"failure": cause})))

    async def _play_with_retries(
        self, task: Task, member: GroupMember, sampling: Sampling, seed: int, step: int, split: Split
    ) -> _Finished | _Failed | _Skipped:
        # A retry is given the same answers: sampling anew would favour those that the grader survives.
        completions: dict[tuple[int, bytes], Completion] = {}

        async def generate(request: Request) -> Completion:
            key = (request.seed, hashlib.sha256(request.prompt_ids.tobytes()).digest())
            if key not in completions:
                completions[key] = await self._engine.generate(request)
            return completions[key]

        config = self._config
        for attempt in range(1 + config.retries):
            conversation = Conversation(
                generate,
                self._chat_format,
                sampling,
                seed=seed,
                max_turns=config.max_turns,
                watchdog=Watchdog(config.timeout),
            )
            attempting = replace(member, attempt=attempt)
            chat = Chat(conversation, self._endpoint, attempting, row=task.row, step=step, split=split)
            played = await self._play_once(task, chat, conversation)
            if not isinstance(played, _Failed):
                break
        await self._engine.release(seed)
        if isinstance(played, _Failed) and conversation.transcript.turns and config.failure_reward is not None:
            return self._with_failure_reward(played.cause, conversation.episode())
        return played

    async def _play_once(self, task: Task, chat: Chat, conversation: Conversation) -> _Finished | _Failed | _Skipped:
        task_copy = replace(task, messages=list(map(dict, task.messages)))  # the environment may change them
        self._playing[conversation] = task
        try:
            async with conversation.watchdog.watching():
                returned = await self._play(task_copy, chat)
            conversation.check()
            env_reward = NO_REWARD if returned is NO_REWARD else checked_reward(returned)
            return _Finished(conversation.episode(), env_reward)
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the last if it awaited something cancelled
            running = asyncio.current_task()
            if isinstance(error, RunError) or (running and running.cancelling()):
                raise
            conversation.check()
            if isinstance(error, Skip):
                tokens = sum(turn.reply.generated_tokens for turn in conversation.transcript.turns)
                return _Skipped(safe_text(str(error)), tokens)
            return _Failed(self._report(task, error))
        finally:
            self._endpoint.dismiss(conversation)
            del self._playing[conversation]
            progress.tick()

    def _report(self, task: Task, error: BaseException) -> str:
        """Show each kind of failure in full, once for each environment; the ledger lists them all."""
        cause = cause_of(error)
        kind = (task.env, task._env_name, cause.kind)
        if kind not in self._reported:
            self._reported.add(kind)
            log.warning("An episode failed on %s\nrow: %s\n%s", task.origin, safe_text(repr(task.row)), cause.details)
        return cause.summary


def _with_turn_rewards(reward: Reward, episode: Episode) -> Reward:
    total = math.fsum(episode.turn_rewards)
    return Reward(reward.value + total, {**reward.components, TURN_REWARDS: total}, reward.info)


def _group_of(task: Task, epoch: int, outcomes: Sequence[Trajectory | _Failed]) -> Group:
    trajectories = []
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Trajectory):
            trajectories.append(outcome)
            continue
        failures.append(outcome.cause)
        if outcome.trajectory:
            trajectories.append(outcome.trajectory)
    return Group(task, epoch, "scored" if trajectories else "failed", trajectories, failures)
