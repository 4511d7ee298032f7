"""Plays the episodes of a group. A failure is retried and reported, and never taken for a wrong answer."""

import asyncio
import json
import logging
import math
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

from rlx.config.sections import RolloutConfig
from rlx.errors import RunError, UserError, first_line
from rlx.generation.base import Engine
from rlx.models.codec import Codec
from rlx.records import Completion, Group, Request, Reward, Sampling, Task, Trajectory
from rlx.rollout.chat import Chat, PromptTooLongError
from rlx.rollout.watchdog import Watchdog
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

Play = Callable[[Task, Chat], Awaitable[float | Reward]]


class Episodes:
    def __init__(self, envs: Mapping[str, Play], engine: Engine, codec: Codec, config: RolloutConfig) -> None:
        self._envs, self._engine, self._codec, self._config = envs, engine, codec, config
        self._reported: set[tuple[type, str, int | None]] = set()

    def fits(self, task: Task) -> bool:
        try:
            return len(self._codec.encode(task.messages)) < self._codec.max_seq_len
        except UserError as error:
            raise UserError(f"{task.origin}: {error}") from None

    async def play_group(self, task: Task, epoch: int, size: int, sampling: Sampling, seed: int) -> Group:
        seeds = [derive_seed(seed, epoch, task.id, sample) for sample in range(size)]
        try:
            results = await gather(*(self._play(task, sampling, seed) for seed in seeds))
        except PromptTooLongError:
            return Group(task, epoch, "too_long")
        trajectories = [result for result in results if isinstance(result, Trajectory)]
        failures = [result for result in results if isinstance(result, str)]
        return Group(task, epoch, "trained" if trajectories else "failed", trajectories, failures)

    async def _play(self, task: Task, sampling: Sampling, seed: int) -> Trajectory | str:
        """The trajectory, or why there is none."""
        # A retry is given the same answers: sampling anew would favour those that the grader survives.
        answered: dict[tuple[int, bytes], Completion] = {}

        async def generate(request: Request) -> Completion:
            if (key := (request.seed, request.prompt_ids.tobytes())) not in answered:
                answered[key] = await self._engine.generate(request)
            return answered[key]

        for _ in range(1 + self._config.retries):
            watchdog = Watchdog(self._config.timeout)
            chat = Chat(generate, self._codec, sampling, seed, watchdog)
            try:
                async with watchdog.watching():
                    reward = await self._envs[task.env](replace(task, messages=list(map(dict, task.messages))), chat)
                return chat._trajectory(_checked(reward))
            except (RunError, PromptTooLongError):
                raise
            except (Exception, asyncio.CancelledError) as error:
                if (running := asyncio.current_task()) and running.cancelling():
                    raise
                failure = self._report(task, error)  # also if the environment awaited something that was cancelled
        return failure

    def _report(self, task: Task, error: BaseException) -> str:
        """Show each kind of failure in full once; the ledger lists them all."""
        frames = traceback.extract_tb(error.__traceback__)
        if (kind := (type(error), frames[-1].filename, frames[-1].lineno)) not in self._reported:
            self._reported.add(kind)
            details = traceback.TracebackException.from_exception(error)
            theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
            details.stack = traceback.StackSummary.from_list(theirs)
            log.warning("An episode failed on %s\nrow: %.600r\n%s", task.origin, task.row, "".join(details.format()))
        return f"{type(error).__name__}: {first_line(error)}"


def _checked(reward: Any) -> Reward:
    def number(value: Any) -> float:
        if not isinstance(value, SupportsFloat) or not math.isfinite(value):
            raise ValueError(f"the reward is {value!r:.80}. Return a finite number for every answer.")
        return float(value)

    if not isinstance(reward, Reward):
        return Reward(number(reward))
    components = {str(name): number(part) for name, part in reward.components.items()}
    return Reward(number(reward.value), components, json.loads(json.dumps({**reward.info}, default=str)))


async def gather(*coroutines: Awaitable[Any]) -> list[Any]:
    """As asyncio.gather, but an error leaves none of the others running."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
