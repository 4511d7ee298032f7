"""The user's functions as graders: of one completion, or of a batch as TRL calls them."""

import asyncio
import copy
import inspect
import math
import os
import traceback
from functools import partial
from types import SimpleNamespace
from typing import Any

from rlx.config.build import locate
from rlx.config.rewards import RewardConfig
from rlx.envs.function import RewardFunction
from rlx.errors import first_line
from rlx.process.calls import call
from rlx.process.pool import KillablePool
from rlx.process.together import gather
from rlx.records import Reward, Task, Trajectory
from rlx.rewards.base import Grader, Verdict
from rlx.rollout.episodes import checked_reward


class FunctionGrader(Grader):
    def __init__(self, name: str, config: RewardConfig, steps: int) -> None:
        super().__init__(name, config)
        self._reward, self._steps = RewardFunction(path := str(config.function), f"{self.key}.function"), steps
        # In processes, since TRL's own functions rely on signals, which work on a main thread only.
        size = min(config.max_concurrent, os.cpu_count() or 1)
        self._pool = KillablePool(f"reward function {path}", partial(BatchFunction, path), size, config.timeout)

    async def grade(self, task: Task, trajectories: list[Trajectory]) -> list[Verdict]:
        if not self._reward.takes_batches:
            return await gather(*(self.tried(partial(self._one, task, trajectory)) for trajectory in trajectories))
        verdicts = await self.tried(partial(self._batch, task, trajectories))
        return [verdicts] * len(trajectories) if isinstance(verdicts, Exception) else verdicts

    def source_code(self) -> str:
        return self._reward.source_code()

    async def close(self) -> None:
        await self._pool.close()

    async def _one(self, task: Task, trajectory: Trajectory) -> Reward:
        calling = call(self._reward.function, trajectory.messages[-1]["content"], copy.deepcopy(task.row))
        return checked_reward(await asyncio.wait_for(calling, self.config.timeout))

    async def _batch(self, task: Task, trajectories: list[Trajectory]) -> list[Verdict]:
        prompt, count = task.row.get("prompt"), len(trajectories)
        step = min(int(trajectory.versions.min(initial=self._steps)) for trajectory in trajectories)
        arguments = {name: [value] * count for name, value in task.row.items() if name not in ("prompt", "completion")}
        if isinstance(prompt, str):  # what TRL calls the standard format
            texts = {"prompts": [prompt] * count, "completions": [own.messages[-1]["content"] for own in trajectories]}
        else:
            texts = {
                "prompts": [own.messages[: own.first_answer] for own in trajectories],
                "completions": [own.messages[own.first_answer :] for own in trajectories],
            }
        ids = [[id for s in own.sequences for id in s.token_ids[s.loss_mask].tolist()] for own in trajectories]
        state = SimpleNamespace(global_step=step, max_steps=self._steps)
        verdicts = await self._pool.call("call", arguments | texts | {"completion_ids": ids, "trainer_state": state})
        if isinstance(verdicts, str):
            raise RuntimeError(verdicts)
        return verdicts


class BatchFunction:
    """In a process of its own."""

    def __init__(self, path: str) -> None:
        self._path, self._function = path, locate(path, "The reward function")

    async def call(self, arguments: dict[str, Any]) -> list[Reward | None] | str:
        """An error comes back as text, since the driver may lack its class."""
        try:
            return await self._call(arguments)
        except Exception as error:
            return f"{self._path} raised {type(error).__name__}: {first_line(error)}\n{traceback.format_exc()}"

    async def _call(self, arguments: dict[str, Any]) -> list[Reward | None]:
        columns: dict[str, Any] = {}
        metrics: dict[str, float] = {}
        count, parameters = len(arguments["completions"]), inspect.signature(self._function).parameters
        arguments |= {
            "log_extra": lambda column, values: columns.update({column: values}),
            "log_metric": lambda name, value: metrics.update({name: value}),
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        values = self._function(**arguments)
        values = list(await values if inspect.isawaitable(values) else values)
        if len(values) != count:
            raise ValueError(f"it returned {len(values)} rewards for {count} completions. Return one for each.")
        return [
            None
            if value is None or math.isnan(value)
            else checked_reward(Reward(value, metrics, {name: column[index] for name, column in columns.items()}))
            for index, value in enumerate(values)
        ]
