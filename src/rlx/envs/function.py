"""One answer, scored by the user's own function."""

import asyncio
import concurrent.futures
import copy
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

from rlx.config.build import locate
from rlx.envs.base import Env, source_of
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
        reply = await chat.complete(task.messages)
        row = copy.deepcopy(task.row)  # the function may change it
        with chat.waiting():
            await self._slots.acquire()
        try:
            reward = await in_thread(self._function, reply.text, row)
            return await reward if inspect.isawaitable(reward) else reward
        finally:
            self._slots.release()

    def source_code(self) -> str:
        return source_of(self._module, getattr(self._function, "func", self._function))  # a partial has a func


async def in_thread(function: Callable[..., Any], *args: Any) -> Any:
    """As asyncio.to_thread, but a call that never returns neither fills a pool nor keeps the process alive."""
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function(*args))
        except (StopIteration, SystemExit) as error:  # asyncio cannot carry the one, and would obey the other
            failure = RuntimeError(f"the function raised {error!r}")
            failure.__cause__ = error
            outcome.set_exception(failure)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)
