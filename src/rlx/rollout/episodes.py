"""Plays the episodes of a group. A failure is retried and reported, and never taken for a wrong answer."""

import asyncio
import json
import logging
import math
import secrets
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

from rlx.config.sections import RolloutConfig
from rlx.errors import RunError, UserError, first_line
from rlx.generation.base import Sampler
from rlx.models.codec import Codec
from rlx.process import progress
from rlx.process.together import gather
from rlx.records import Completion, Group, GroupMember, Request, Reward, Sampling, Task, Trajectory
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation, PromptTooLongError
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.transcript import Transcript
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

Play = Callable[[Task, Chat], Awaitable[float | Reward]]
Grade = Callable[[Task, list[Trajectory]], Awaitable[list[Reward | Exception]]]  # the final rewards of a group
Result = tuple[Trajectory | None, str | None]  # what there is to train on, and the cause if the episode failed


class Episodes:
    def __init__(
        self,
        play: Play,
        engine: Sampler,
        codec: Codec,
        endpoint: Endpoint,
        config: RolloutConfig,
        grade: Grade | None = None,
    ) -> None:
        self._grade = grade
        self._play, self._engine, self._codec, self._endpoint, self._config = play, engine, codec, endpoint, config
        self._reported: set[tuple[str, str, type, str, int | None]] = set()
        self._playing: dict[Conversation, Task] = {}  # the oldest first

    def waits(self) -> str:
        """Who waits for what, for the report of a stall."""
        asking = sum(conversation.asking > 0 for conversation in self._playing)
        oldest = next((f" The oldest is on {task.origin}." for task in self._playing.values()), "")
        return f"{asking} episodes wait for an engine, and {len(self._playing) - asking} for their environment.{oldest}"

    def fits(self, task: Task) -> bool:
        """Whether the task's own messages leave room. What its environment adds shows only in play."""
        try:
            return (
                not task.messages
                or len(Transcript(self._codec).prompt(task.messages).token_ids) < self._codec.max_seq_len
            )
        except (UserError, ValueError) as error:
            raise UserError(f"{task.origin}: {error}") from None

    async def play_group(self, task: Task, epoch: int, size: int, sampling: Sampling, seed: int) -> Group:
        seeds = [derive_seed(seed, epoch, task.id, sample) for sample in range(size)]
        group_id = secrets.token_hex(8)
        members = [GroupMember(group_id, size, sample) for sample in range(size)]
        try:
            results = await gather(*(self._episode(task, member, sampling, seeds[member.index]) for member in members))
        except PromptTooLongError:
            return Group(task, epoch, "too_long")
        if self._grade:
            results = await self._graded(self._grade, task, results)
        trajectories = [trajectory for trajectory, _ in results if trajectory]
        failures = [failure for _, failure in results if failure]
        return Group(task, epoch, "trained" if trajectories else "failed", trajectories, failures)

    async def _graded(self, grade: Grade, task: Task, results: list[Result]) -> list[Result]:
        sound = {index: trajectory for index, (trajectory, failure) in enumerate(results) if trajectory and not failure}
        rewards, results = await grade(task, list(sound.values())) if sound else [], list(results)
        for (index, trajectory), reward in zip(sound.items(), rewards, strict=True):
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
            if (key := (request.seed, request.prompt_ids.tobytes())) not in answered:
                answered[key] = await self._engine.generate(request)
            return answered[key]

        config, trajectory = self._config, None
        for attempt in range(1 + config.retries):
            conversation = Conversation(
                generate,
                self._codec,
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
        except (Exception, asyncio.CancelledError) as error:  # the latter also if it awaited something cancelled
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
        frames = traceback.extract_tb(error.__traceback__)
        if (
            kind := (task.env, task._env_name, type(error), frames[-1].filename, frames[-1].lineno)
        ) not in self._reported:
            self._reported.add(kind)
            details = traceback.TracebackException.from_exception(error)
            theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
            details.stack = traceback.StackSummary.from_list(theirs)
            log.warning("An episode failed on %s\nrow: %.600r\n%s", task.origin, task.row, "".join(details.format()))
        return f"{type(error).__name__}: {first_line(error)}"


def checked_reward(reward: Any) -> Reward:
    def number(value: Any) -> float:
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"the reward is {value!r:.80}. Return a finite number for every answer.")
        return float(value)

    if not isinstance(reward, Reward):
        return Reward(number(reward))
    components = {str(name): number(part) for name, part in reward.components.items()}
    return Reward(number(reward.value), components, json.loads(json.dumps({**reward.info}, default=str)))
