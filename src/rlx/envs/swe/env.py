"""An episode: a shell in a sandboxed copy of the repository, until the model answers without a command."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from rlx.config.envs import SandboxConfig
from rlx.envs.base import Env, RunContext
from rlx.envs.swe.grading import grade
from rlx.envs.swe.instance import Instance
from rlx.envs.toolbox import Function, ToolFailureError, use_tools
from rlx.errors import UserError
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.pool import Sandboxes
from rlx.sandbox.workspace import Workspace

_SYSTEM = (
    "You are in the root of a repository. Change its source code, through the bash tool, so that the user's problem "
    "is solved. Changes to tests are ignored. When you are done, answer without calling a tool."
)
_PROBE = "import pytest, shutil; assert shutil.which('git'), 'no git'"


class SweEnv(Env):
    def __init__(
        self,
        repos: str = ".",
        image: str | None = None,
        test_timeout: float = 300.0,
        sandbox: Mapping[str, Any] | None = None,
    ) -> None:
        config = SandboxConfig(**(sandbox or {}))
        if config.backend == "remote":
            raise UserError("env=swe needs a sandbox with a shell. Set env.sandbox.backend=bubblewrap.")
        self._repos, self._image, self._test_timeout, self._sandboxes = repos, image, test_timeout, Sandboxes(config)
        self._probes: dict[bool, str | None] = {}  # one task's image, and None if any task has no image

    def check(self, task: Task) -> None:
        image = Instance.of(task.row, self._repos, self._image).image
        self._probes.setdefault(bool(image), image)

    async def start(self, run: RunContext) -> None:
        self._sandboxes.spread(run._nodes)
        for image in self._probes.values():
            where = "the image" if image else "env.sandbox.python (pip install pytest) and on this machine"
            await self._sandboxes.check(_PROBE, image, f"env=swe needs pytest and git, in {where}.")

    async def play(self, task: Task, chat: Chat) -> Reward:
        instance = Instance.of(task.row, self._repos, self._image)
        async with self._checked_out(instance, chat) as sandbox:

            async def bash(command: str) -> str:
                """Run a shell command in the repository's root, and show its output."""
                try:
                    return str(await sandbox.shell(command))
                except SandboxLostError as error:
                    raise ToolFailureError(error) from None

            system = [] if task.messages[0]["role"] == "system" else [{"role": "system", "content": _SYSTEM}]
            await sandbox.mark()
            try:
                await use_tools(chat, [*system, *task.messages], [Function(bash)], task.row)
                changes = await sandbox.changes()
            except (ToolFailureError, SandboxLostError) as error:  # the model's doing, and its work is gone
                return Reward(0.0, {"fail_to_pass": 0.0}, {"tests": f"The model broke its sandbox: {error}"})
        async with self._checked_out(instance, chat) as sandbox:
            with chat.waiting():  # the tests have their own limit
                return await grade(instance, changes, sandbox, self._test_timeout)

    @asynccontextmanager
    async def _checked_out(self, instance: Instance, chat: Chat) -> AsyncIterator[Workspace]:
        async with self._sandboxes.open(chat.waiting, instance.image) as sandbox:
            assert isinstance(sandbox, Workspace)
            await instance.lay_out(sandbox)
            yield sandbox
