"""`env=tools`: the model may run Python in a sandbox and call the user's functions, and then answers."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from rlx.config.build import locate
from rlx.config.envs import SandboxConfig
from rlx.config.workers import WorkerLimit
from rlx.envs.base import Env, RunContext
from rlx.envs.math import MathEnv
from rlx.envs.tool_loop import use_tools
from rlx.errors import UserError
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.rollout.scores import NO_REWARD, NoReward
from rlx.rollout.tools import FunctionTool
from rlx.sandbox.base import Sandbox, SandboxLostError
from rlx.sandbox.pool import Sandboxes


class ToolsEnv(Env):
    """In this environment the model calls tools, and its first answer without a call is graded."""

    _offers_tools = True
    _takes_notes_in_check = False

    def __init__(
        self,
        tools: Sequence[str] = (),
        python_tool: bool = True,
        reward: str | None = None,
        sandbox: Mapping[str, Any] | None = None,
        reward_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.reward = reward  # as in FunctionEnv; without it, the last answer is graded as maths
        self.reward_args = dict(reward_args or {})
        if reward_args and not reward:
            raise UserError(
                "env.reward_args are the arguments of env.reward, which is not set. Set it, or remove them."
            )
        self._tool_functions = [locate(path, "env.tools") for path in tools]
        self._tools = [FunctionTool(function) for function in self._tool_functions]
        names = [tool.name for tool in self._tools]
        if python_tool:
            names.append("python")
        if not names or len(set(names)) < len(names):
            raise UserError(f"env=tools needs tools, each with a name of its own, and has {names}. Check env.tools.")
        self._sandboxes = Sandboxes(SandboxConfig(**(sandbox or {}))) if python_tool else None
        self._math = None if reward else MathEnv()
        self._reads_final_answer = not reward

    async def play(self, task: Task, chat: Chat) -> Reward | NoReward:
        async with AsyncExitStack() as opened:
            python = [self._python_tool(self._sandboxes, chat, opened)] if self._sandboxes else []
            reply = await use_tools(chat, task.messages, [*python, *self._tools])
        return await self._math.grade(reply, task, chat) if self._math else NO_REWARD

    def _python_tool(self, sandboxes: Sandboxes, chat: Chat, opened: AsyncExitStack) -> FunctionTool:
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

        return FunctionTool(python)

    def check(self, task: Task) -> None:
        if self._math:
            self._math.check(task)

    def _worker_limits(self, nodes: int) -> Iterable[WorkerLimit]:
        return [self._sandboxes.worker_limit(nodes)] if self._sandboxes else []

    async def start(self, run: RunContext) -> None:
        if self._sandboxes:
            self._sandboxes.run_on(run._nodes, [run.folder, *run._data], run._place)
            await self._sandboxes.check()
        if self._math:
            await self._math.start(run)

    async def close(self) -> None:
        if self._math:
            await self._math.close()
