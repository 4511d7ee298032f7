"""The environments of `data.sources`, as one."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack

from rlx.envs.base import Env, RunContext, joined_sources
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat


class MixtureEnv(Env):
    def __init__(self, by_source: Mapping[str, Env]) -> None:
        self._by_source = by_source
        self._distinct = list({id(env): env for env in by_source.values()}.values())
        self._started = AsyncExitStack()

    async def play(self, task: Task, chat: Chat) -> float | Reward:
        return await self._by_source[task.env].play(task, chat)

    def _unchecked(self) -> Iterable[str]:
        return dict.fromkeys(phrase for env in self._distinct for phrase in env._unchecked())

    def source_code(self) -> str:
        return joined_sources(env.source_code() for env in self._distinct)

    async def start(self, run: RunContext) -> None:
        for env in self._distinct:
            self._started.push_async_callback(env.close)
            await env.start(run)

    async def close(self) -> None:
        await self._started.aclose()
