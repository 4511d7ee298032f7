"""Plays the episodes of a group. A failure is retried and reported, and never taken for a wrong answer."""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import replace

from rlx.chat.format import ChatFormat
from rlx.config.sections import RolloutConfig
from rlx.errors import RunError, UserError
from rlx.generation.base import Sampler
from rlx.process import progress
from rlx.process.concurrency import gather
from rlx.records import Completion, Group, GroupMember, Request, Reward, Sampling, Task, Trajectory
from rlx.rollout.causes import cause_of, safe_text
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation, PromptTooLongError
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.scores import Rewards, Verdicts, checked_reward
from rlx.rollout.transcript import Transcript
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

Play = Callable[[Task, Chat], Awaitable[float | Reward]]
Result = tuple[Trajectory | None, str | None]  # what there is to train on, and the cause if the episode failed


class RolloutWorker:
    def __init__(
        self,
        play: Play,
        engine: Sampler,
        chat_format: ChatFormat,
        endpoint: Endpoint,
        config: RolloutConfig,
        rewards: Rewards | None = None,
    ) -> None:
        self._chat_format, self._rewards = chat_format, rewards
        self._play, self._engine, self._endpoint, self._config = play, engine, endpoint, config
        self._reported: set[tuple[str, str, str]] = set()
        self._playing: dict[Conversation, Task] = {}  # the oldest first

    def waits(self) -> str:
        """Who waits for what, for the report of a stall."""
        asking = sum(conversation.asking > 0 for conversation in self._playing)
        oldest = next((f" The oldest is on {task.origin}." for task in self._playing.values()), "")
        return f"{asking} episodes wait for an engine, and {len(self._playing) - asking} for their environment.{oldest}"

    def fits(self, task: Task) -> bool:
        """Whether the task's own messages leave room. What its environment adds shows only in play."""
        if not task.messages:
            return True
        try:
            prompt = Transcript(self._chat_format).prompt(task.messages)
        except (UserError, ValueError) as error:
            raise UserError(f"{task.origin}: {error}") from None
        return len(prompt.token_ids) < self._chat_format.tokenizer.max_seq_len

    async def play_group(self, task: Task, epoch: int, size: int, sampling: Sampling, seed: int) -> Group:
        seeds = [derive_seed(seed, epoch, task.id, sample) for sample in range(size)]
        group_id = secrets.token_hex(8)
        members = [GroupMember(group_id, size, sample) for sample in range(size)]
        verdicts: dict[int, Verdicts] = {}  # of the episodes that did not fail

        async def play_and_grade(member: GroupMember) -> Result:
            trajectory, failure = await self._episode(task, member, sampling, seeds[member.index])
            if self._rewards and trajectory and not failure:
                verdicts[member.index] = await self._rewards.grade_episode(task, trajectory)
            return trajectory, failure

        try:
            results = await gather(*map(play_and_grade, members))
        except PromptTooLongError:
            return Group(task, epoch, "too_long")
        if self._rewards and verdicts:
            results = await self._graded(self._rewards, task, results, verdicts)
        trajectories = [trajectory for trajectory, _ in results if trajectory]
        failures = [failure for _, failure in results if failure]
        return Group(task, epoch, "trained" if trajectories else "failed", trajectories, failures)

    async def _graded(
        self, rewards: Rewards, task: Task, results: list[Result], verdicts: dict[int, Verdicts]
    ) -> list[Result]:
        sound = {index: trajectory for index, (trajectory, failure) in enumerate(results) if trajectory and not failure}
        graded = await rewards.grade_group(task, list(sound.values()), [verdicts[index] for index in sound])
        results = list(results)
        for (index, trajectory), reward in zip(sound.items(), graded, strict=True):
            if isinstance(reward, Reward):
                results[index] = replace(trajectory, reward=reward), None
            else:
                fixed = self._fixed_reward(failure := self._report(task, reward))
                results[index] = replace(trajectory, reward=fixed) if fixed else None, failure
        return results

    def _fixed_reward(self, failure: str) -> Reward | None:
        value = self._config.failure_reward
        return None if value is None else Reward(value, info={"failure": failure})

    async def _episode(self, task: Task, member: GroupMember, sampling: Sampling, seed: int) -> Result:
        # A retry is given the same answers: sampling anew would favour those that the grader survives.
        answered: dict[tuple[int, bytes], Completion] = {}

        async def generate(request: Request) -> Completion:
            if (key := (request.seed, hashlib.sha256(request.prompt_ids.tobytes()).digest())) not in answered:
                answered[key] = await self._engine.generate(request)
            return answered[key]

        config, trajectory = self._config, None
        for attempt in range(1 + config.retries):
            conversation = Conversation(
                generate,
                self._chat_format,
                sampling,
                seed=seed,
                max_turns=config.max_turns,
                watchdog=Watchdog(config.timeout),
            )
            trajectory, failure = await self._attempt(task, replace(member, attempt=attempt), conversation)
            if trajectory:
                break
        await self._engine.release(seed)
        if failure and conversation.transcript.turns and (fixed := self._fixed_reward(failure)):
            trajectory = conversation.trajectory(fixed)
        return trajectory, failure

    async def _attempt(self, task: Task, member: GroupMember, conversation: Conversation) -> Result:
        own = replace(task, messages=list(map(dict, task.messages)))  # the environment may change them
        self._playing[conversation] = task
        try:
            async with conversation.watchdog.watching():
                reward = await self._play(own, Chat(conversation, self._endpoint, member))
            conversation.check()
            return conversation.trajectory(checked_reward(reward)), None
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the last if it awaited something cancelled
            if isinstance(error, RunError) or ((running := asyncio.current_task()) and running.cancelling()):
                raise
            conversation.check()
            return None, self._report(task, error)
        finally:
            self._endpoint.dismiss(conversation)
            del self._playing[conversation]
            progress.tick()

    def _report(self, task: Task, error: BaseException) -> str:
        """Show each kind of failure in full, once for each environment; the ledger lists them all."""
        cause = cause_of(error)
        if (kind := (task.env, task._env_name, cause.kind)) not in self._reported:
            self._reported.add(kind)
            log.warning("An episode failed on %s\nrow: %s\n%s", task.origin, safe_text(repr(task.row)), cause.details)
        return cause.summary
