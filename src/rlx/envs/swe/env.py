"""In an episode, the model has a shell in a sandboxed copy of the repository until it answers without a command."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from rlx.config.envs import SandboxConfig
from rlx.config.workers import WorkerLimit
from rlx.envs.base import Env, RunContext
from rlx.envs.swe.checkout import collect_changes, open_for_model
from rlx.envs.swe.grading import SweGrader
from rlx.envs.swe.instance import Instance
from rlx.envs.swe.script_runner import require_swebench
from rlx.envs.tool_loop import use_tools
from rlx.errors import UserError
from rlx.records import Reward, Row, Task
from rlx.rollout.chat import Chat
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.pool import Sandboxes

_SYSTEM = (
    "You are in the root of a repository. Change its source code, through the bash tool, so that the user's problem "
    "is solved. Changes to tests are ignored. When you are done, answer without calling a tool."
)
_PROBE_GIT = "import shutil; assert shutil.which('git'), 'no git'"
_PROBE_PYTEST = "import subprocess; assert not subprocess.call(['python3', '-I', '-c', 'import pytest']), 'no pytest'"
_MAX_PROBED_IMAGES = 32


class SweEnv(Env):
    """In this environment, the model repairs a repository in a sandbox, and earns 1 if the hidden tests then pass."""

    _offers_tools = True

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
        self._repos = repos
        self._image = image
        self._sandboxes = Sandboxes(config)
        self.grader = SweGrader(self._sandboxes, test_timeout)
        self.max_concurrent = config.max_concurrent
        self._log_parsers: set[str] = set()
        self._probes: dict[tuple[str | None, bool], str | None] = {}  # an image, by its family and its need of pytest
        self._noted: list[Task] = []  # the first with each log parser or probe

    def instance(self, row: Row) -> Instance:
        return Instance.of(row, self._repos, self._image)

    def check(self, task: Task) -> None:
        instance = self.instance(task.row)
        notes = len(self._log_parsers) + len(self._probes)
        if instance.eval_script and instance.eval_script.log_parser not in self._log_parsers:
            require_swebench()
            self._log_parsers.add(instance.eval_script.log_parser)
        # The images of one repository are built alike. A probe downloads an image from a registry, so one must do.
        family = None
        if instance.image:
            family = "a registry" if "://" in instance.image else task.row.get("repo") or instance.image
        if not family or len(self._probes) < _MAX_PROBED_IMAGES:
            self._probes.setdefault((family, not instance.eval_script), instance.image)
        if len(self._log_parsers) + len(self._probes) > notes:
            self._noted.append(task)

    def _tasks_with_notes(self, tasks: Iterable[Task]) -> Iterable[Task]:
        return self._noted

    def _worker_limits(self, nodes: int) -> Iterable[WorkerLimit]:
        return [self._sandboxes.worker_limit(nodes)]

    async def start(self, run: RunContext) -> None:
        self._sandboxes.run_on(run._nodes, [run.folder, *run._data, Path(self._repos)], run._place)
        for (_, needs_pytest), image in self._probes.items():
            code = f"{_PROBE_GIT}; {_PROBE_PYTEST}" if needs_pytest else _PROBE_GIT
            needs = "pytest and git" if needs_pytest else "git"
            where = f"the image {image}" if image else "env.sandbox.python and on this machine"
            await self._sandboxes.check(code, image, f"env=swe needs {needs}, in {where}.")
        for name in sorted(self._log_parsers):
            try:
                await self.grader.scripts.check_log_parser(name)
            except ValueError as error:
                raise UserError(f"A row cannot be graded: {error}") from None

    async def close(self) -> None:
        await self.grader.close()

    async def play(self, task: Task, chat: Chat) -> Reward:
        instance = self.instance(task.row)
        async with AsyncExitStack() as stack:
            with chat.waiting():  # the queue, and steps with limits of their own
                sandbox = await stack.enter_async_context(open_for_model(self._sandboxes, instance))

            async def bash(command: str) -> str:
                """Run a shell command in the repository's root, and show its output."""
                return str(await sandbox.shell(command))

            system = [] if task.messages[0]["role"] == "system" else [{"role": "system", "content": _SYSTEM}]
            try:
                await use_tools(chat, [*system, *task.messages], [bash])
                changes = await collect_changes(sandbox, instance)
            except SandboxLostError as error:  # the model's doing, and its work is gone
                return Reward(0.0, {"fail_to_pass": 0.0}, {"tests": f"The model broke its sandbox: {error}"})
        with chat.waiting():  # the tests have their own limit
            return await self.grader.grade(instance, changes)
