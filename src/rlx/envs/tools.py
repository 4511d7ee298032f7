"""`env=tools`: the model may run Python in a sandbox and call the user's functions, and then answers."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from rlx.config.build import locate
from rlx.config.envs import SandboxConfig
from rlx.envs.base import Env, RunContext, joined_sources, source_of
from rlx.envs.function import FunctionEnv
from rlx.envs.math import MathEnv
from rlx.envs.toolbox import Function, use_tools
from rlx.errors import UserError
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.sandbox.base import Sandbox, SandboxLostError
from rlx.sandbox.pool import Sandboxes


class ToolsEnv(Env):
    _offers_tools = True

    def __init__(
        self,
        tools: Sequence[str] = (),
        python_tool: bool = True,
        reward: str | None = None,
        sandbox: Mapping[str, Any] | None = None,
    ) -> None:
        self._functions = [Function(locate(path, "env.tools")) for path in tools]
        names = [function.name for function in self._functions] + ["python"] * python_tool
        if not names or len(set(names)) < len(names):
            raise UserError(f"env=tools needs tools, each with a name of its own, and has {names}. Check env.tools.")
        self._sandboxes = Sandboxes(SandboxConfig(**(sandbox or {}))) if python_tool else None
        self._grader = FunctionEnv(reward) if reward else MathEnv()
        self._reward_function = self._grader._reward_function
        self._reads_final_answer = self._grader._reads_final_answer

    async def play(self, task: Task, chat: Chat) -> float | Reward:
        async with AsyncExitStack() as opened:
            python = [self._python_tool(self._sandboxes, chat, opened)] if self._sandboxes else []
            reply = await use_tools(chat, task.messages, [*python, *self._functions], copy.deepcopy(task.row))
        return await self._grader.grade(reply, task, chat)

    def _python_tool(self, sandboxes: Sandboxes, chat: Chat, opened: AsyncExitStack) -> Function:
        sandbox: Sandbox | None = None  # opened on first use, since many episodes never call it

        async def python(code: str) -> str:
            """Run Python code and show what it prints. Variables are kept between calls."""
            nonlocal sandbox
            try:
                sandbox = sandbox or await opened.enter_async_context(sandboxes.open(chat.waiting))
                return str(await sandbox.python(code))
            except SandboxLostError as error:
                sandbox = None
                await opened.aclose()
                return f"Error: the sandbox was restarted, and its variables and files are gone: {error}."

        return Function(python)

    def check(self, task: Task) -> None:
        self._grader.check(task)

    def source_code(self) -> str:
        sources = [self._grader.source_code(), *(source_of(function.function) for function in self._functions)]
        return joined_sources(sources)

    def _reward_definitions(self) -> list[object]:
        return [*self._grader._reward_definitions(), *(function.function for function in self._functions)]

    async def start(self, run: RunContext) -> None:
        if self._sandboxes:
            self._sandboxes.place(run._nodes, [run.folder, *run._data])
            await self._sandboxes.check()
        await self._grader.start(run)

    async def close(self) -> None:
        await self._grader.close()
