"""Combines the environments of `data.sources` into one."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack

from rlx.envs.base import Env, RunContext
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.rollout.scores import NoReward


class MixtureEnv(Env):
    """This environment hands each task to the environment of its source."""

    def __init__(self, by_source: Mapping[str, Env], unnamed: Env | None = None) -> None:
        """`unnamed` plays the tasks of data.train and data.validation, where the run has those too."""
        self._by_source = by_source
        self._unnamed = unnamed
        envs = [*by_source.values(), unnamed] if unnamed else by_source.values()
        self._distinct = list({id(env): env for env in envs}.values())
        self._started = AsyncExitStack()
        self._offers_tools = any(env._offers_tools for env in self._distinct)
        self._reads_final_answer = any(env._reads_final_answer for env in self._distinct)

    async def play(self, task: Task, chat: Chat) -> float | Reward | NoReward:
        return await self._env_of(task).play(task, chat)

    def _env_of(self, task: Task) -> Env:
        if self._unnamed and task.env not in self._by_source:
            return self._unnamed
        return self._by_source[task.env]

    def _task_names(self, loaded: set[str]) -> set[str] | None:
        if not self._unnamed:
            return loaded
        names = self._unnamed._task_names(loaded - self._by_source.keys())
        return None if names is None else names | (loaded & self._by_source.keys())

    def _unchecked(self) -> Iterable[str]:
        return dict.fromkeys(phrase for env in self._distinct for phrase in env._unchecked())

    async def start(self, run: RunContext) -> None:
        for env in self._distinct:
            self._started.push_async_callback(env.close)
            await env.start(run)

    async def close(self) -> None:
        await self._started.aclose()
