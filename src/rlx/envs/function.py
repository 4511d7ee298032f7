"""One answer, scored by the user's own function."""

import asyncio
import copy
import inspect
import sys

from rlx.config.build import locate
from rlx.envs.base import Env, source_of
from rlx.errors import UserError
from rlx.process.calls import call
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat


class RewardFunction:
    """The user's function at a dotted path."""

    def __init__(self, path: str, key: str) -> None:
        self.function, self._module = locate(path, key), sys.modules[path.rpartition(".")[0]]
        signature = inspect.signature(self.function)
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        self.takes_batches = "completions" in signature.parameters or kinds == [inspect.Parameter.VAR_KEYWORD]
        try:
            if not self.takes_batches:
                signature.bind("completion", {})
        except TypeError:
            raise UserError(
                f"{key}={path} takes {signature}. It must take (completion, row), or (completions, **kwargs) as in TRL."
            ) from None

    def source_code(self) -> str:
        return source_of(self._module, getattr(self.function, "func", self.function))  # a partial has a func


class FunctionEnv(Env):
    def __init__(self, reward: str, workers: int = 8) -> None:
        self._reward, self._path, self._workers = RewardFunction(reward, "env.reward"), reward, workers
        self._slots = asyncio.Semaphore(workers)

    async def play(self, task: Task, chat: Chat) -> float | Reward:
        return await self.grade((await chat.complete(task.messages)).text, task, chat)

    async def grade(self, completion: str, task: Task, chat: Chat) -> float | Reward:
        if self._reward.takes_batches:
            return 0.0  # until the group is complete
        row = copy.deepcopy(task.row)  # the function may change it
        with chat.waiting():
            await self._slots.acquire()
        try:
            return await call(self._reward.function, completion, row)
        finally:
            self._slots.release()

    def _batch_reward(self, task: Task) -> tuple[str, int] | None:
        return (self._path, self._workers) if self._reward.takes_batches else None

    def source_code(self) -> str:
        return self._reward.source_code()
