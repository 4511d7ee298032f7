"""Plays the episodes of a group. A failure is retried and reported, and never taken for a wrong answer."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from xxhash import xxh3_128_digest

from rlx.chat.format import ChatFormat
from rlx.config.sections import RolloutConfig
from rlx.errors import RunError, Skip
from rlx.generation.base import Sampler
from rlx.process import progress
from rlx.process.concurrency import gather
from rlx.records import (
    Completion,
    Episode,
    Group,
    GroupMember,
    Request,
    Reward,
    Task,
)
from rlx.rollout.causes import safe_text
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation, PromptTooLongError
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.groups import Assignment, Failed, FailureLog, Graded, Played
from rlx.rollout.scores import NO_REWARD, NoReward, Rewards, checked_reward
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

Play = Callable[[Task, Chat], Awaitable[float | Reward | NoReward]]


@dataclass(frozen=True)
class _Finished:
    """This is an episode that the environment played to its end."""

    episode: Episode
    env_reward: Reward | NoReward


@dataclass(frozen=True)
class _Skipped:
    """This is an episode whose environment raised Skip."""

    reason: str
    generated_tokens: int


class RolloutWorker:
    """The worker plays the episodes of a group in their environment, and has the graders beside it score them.

    It lives in the driver, or in an actor of its own.
    """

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
        self._failures = FailureLog()
        self._playing: dict[Conversation, Task] = {}  # the oldest first

    def waits(self) -> str:
        """Describe what the episodes in progress wait for, for the report of a stall."""
        asking = sum(conversation.asking > 0 for conversation in self._playing)
        oldest = next((f" The oldest is on {task.origin}." for task in self._playing.values()), "")
        return f"{asking} episodes wait for an engine, and {len(self._playing) - asking} for their environment.{oldest}"

    async def play(self, assignment: Assignment) -> Played:
        task, epoch, size = assignment.task, assignment.epoch, assignment.size
        group_id = secrets.token_hex(8)

        async def play_and_grade(index: int) -> Graded | Failed | _Skipped:
            seed = derive_seed(assignment.seed, epoch, task.id, index)
            played = await self._play_with_retries(assignment, GroupMember(group_id, size, index), seed)
            if isinstance(played, _Finished):
                results = await self._rewards.grade_episode(task, played.episode, played.env_reward)
                return Graded(played.episode, results)
            return played  # after a skip the others go on, or timing would decide what an engine batches

        try:
            outcomes = await gather(*map(play_and_grade, range(size)))
        except PromptTooLongError:
            return Group(task, epoch, "too_long")
        episodes = [each.episode for each in outcomes if isinstance(each, Graded)]
        if skipped := [each for each in outcomes if isinstance(each, _Skipped)]:
            # The whole group goes, since those that are left would be no fair sample of the model's answers.
            failures = [each.cause for each in outcomes if isinstance(each, Failed)]
            discarded: list[Episode | _Skipped] = [*episodes, *skipped]
            tokens = sum(each.generated_tokens for each in discarded)
            reason = skipped[0].reason
            return Group(task, epoch, "skipped", failures=failures, skip_reason=reason, discarded_tokens=tokens)
        in_group = iter(await self._rewards.grade_group(task, episodes) if episodes else ())
        return [
            Graded(each.episode, {**each.results, **next(in_group)}) if isinstance(each, Graded) else each
            for each in outcomes
        ]

    async def _play_with_retries(
        self, assignment: Assignment, member: GroupMember, seed: int
    ) -> _Finished | Failed | _Skipped:
        # A retry is given the same answers: sampling anew would favour those that the grader survives.
        completions: dict[tuple[int, bytes], Completion] = {}

        async def generate(request: Request) -> Completion:
            key = (request.seed, xxh3_128_digest(request.prompt_ids.tobytes()))
            if key not in completions:
                completions[key] = await self._engine.generate(request)
            return completions[key]

        config, task = self._config, assignment.task
        for attempt in range(1 + config.retries):
            conversation = Conversation(
                generate,
                self._chat_format,
                assignment.sampling,
                seed=seed,
                max_turns=config.max_turns,
                watchdog=Watchdog(config.timeout),
            )
            attempting = replace(member, attempt=attempt)
            chat = Chat(
                conversation, self._endpoint, attempting, row=task.row, step=assignment.step, split=assignment.split
            )
            played = await self._play_once(task, chat, conversation)
            if not isinstance(played, Failed):
                break
        await self._engine.release(seed)
        if isinstance(played, Failed) and conversation.transcript.turns and config.failure_reward is not None:
            return Failed(played.cause, conversation.episode())
        return played

    async def _play_once(self, task: Task, chat: Chat, conversation: Conversation) -> _Finished | Failed | _Skipped:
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
            return Failed(self._failures.report(task, error))
        finally:
            self._endpoint.dismiss(conversation)
            del self._playing[conversation]
            progress.tick()
