"""One answer, scored by the user's own function."""

import asyncio
import copy
import inspect
import sys

from rlx.config.build import locate
from rlx.envs.base import Env, source_of
from rlx.envs.calls import call
from rlx.errors import UserError
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat


class FunctionEnv(Env):
    def __init__(self, reward: str, workers: int = 8) -> None:
        self._function, self._module = locate(reward, "env.reward"), sys.modules[reward.rpartition(".")[0]]
        signature = inspect.signature(self._function)
        try:
            signature.bind("completion", {})
        except TypeError:
            raise UserError(f"env.reward={reward} takes {signature}. It must take (completion, row).") from None
        self._slots = asyncio.Semaphore(workers)

    async def play(self, task: Task, chat: Chat) -> float | Reward:
        return await self.grade((await chat.complete(task.messages)).text, task, chat)

    async def grade(self, completion: str, task: Task, chat: Chat) -> float | Reward:
        row = copy.deepcopy(task.row)  # the function may change it
        with chat.waiting():
            await self._slots.acquire()
        try:
            return await call(self._function, completion, row)
        finally:
            self._slots.release()

    def source_code(self) -> str:
        return source_of(self._module, getattr(self._function, "func", self._function))  # a partial has a func
