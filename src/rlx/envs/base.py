"""This module defines the base class of environments."""

import abc
import ast
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import Any

from rlx.config import given
from rlx.config.workers import WorkerLimit, WorkerPlace
from rlx.process.worker import StartWorker
from rlx.records import Reward, Row, ScoredGroup, Task
from rlx.rollout.chat import Chat
from rlx.rollout.scores import NoReward


@dataclass(frozen=True)
class RunContext:
    """This is what a run offers to an environment that starts servers itself."""

    folder: Path  # the run folder
    base_url: Callable[[], Awaitable[str]]  # starts the endpoint for agents, and gives its URL
    _nodes: Sequence[StartWorker] = ()  # internal: for sandboxes; empty where the run has only this machine
    _group_sizes: Sequence[int] = ()  # internal: in training, and in validation
    _data: Sequence[Path] = ()  # internal: what the config names as data, which a sandbox must not see
    _patience: float = 600.0  # internal: the seconds after which a silent server counts as dead
    _place: WorkerPlace = WorkerPlace()  # internal: among the rollout workers, which share the run's limits


class Env(abc.ABC):
    """An environment plays episodes, many at once, so whatever belongs to one episode stays inside `play`.

    The keys under `env` are the constructor's arguments. A dry run calls the constructor too: check the arguments
    there, and leave anything slow to `start`.
    """

    generates_by_default = False  # whether an unset data.train means `generated`
    reads_prompts = True  # if not, rows need no prompt column, and tasks have only their `row`
    _tool_functions: Sequence[Callable[..., Any]] = ()  # internal: a resume compares their code too
    _offers_tools = False  # internal: if so, a chat template that cannot show calls is refused at the start
    _reads_final_answer = False  # internal: the same for one whose reasoning cannot be told from its answer
    _takes_notes_in_check = True  # internal: whether `start` or `play` may need what `check` has seen
    _directed_by_driver = False  # internal: whether `play` stays in the driver, and only its conversations in workers

    @abc.abstractmethod
    async def play(self, task: Task, chat: Chat) -> float | Reward | NoReward:
        """Have the model work on the task through `chat`, and score the result.

        Raising is a failure, not a 0. Raise `rlx.Skip` to pass over the task.
        """

    def name(self, task: Task) -> str:
        """Return the name that a task's metrics go under, where one class stands for several environments."""
        return type(self).__name__.removesuffix("Env").lower() or "env"

    def check(self, task: Task) -> None:  # noqa: B027
        """Raise ValueError if this task cannot be played. Every row passes through here before the run starts."""

    def generate(self, split: str) -> Iterable[Row]:
        """Return the rows that `generated` stands for in data.train ("train") or data.validation ("validation")."""
        return ()

    def on_step(
        self, step: int, groups: list[ScoredGroup]
    ) -> Mapping[str, float] | Awaitable[Mapping[str, float] | None] | None:
        """This runs once the groups of a training step are scored, and may be async. It may return metrics.

        `step` counts from 1, as in the metrics. `groups` are this environment's, with those that were filtered.
        """
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return, as plain JSON values, what a resumed run needs to go on as this one would."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take back what `state_dict` returned at the checkpoint's step. This runs after `start`."""

    def source_code(self) -> str:
        """Return the user's code that decides the reward. A resume is refused if it has changed."""
        return source_of(type(self))

    def _task_names(self, loaded: set[str]) -> set[str] | None:
        """Internal: return the names that tasks will have in the run, or None if only `start` can tell.

        `loaded` are those that `name` gave when the rows were read.
        """
        return loaded

    def _unchecked(self) -> Iterable[str]:
        """Internal: return phrases for the dry run's list of what only the start of a run can tell."""
        return ()

    def _tasks_with_notes(self, tasks: Iterable[Task]) -> Iterable[Task]:
        """Internal: return those of the checked tasks that a rollout worker's instance must `check` too."""
        return () if type(self).check is Env.check or not self._takes_notes_in_check else tasks

    def _worker_limits(self, nodes: int) -> Iterable[WorkerLimit]:
        """Internal: return the limits of which each rollout worker needs a share."""
        return ()

    async def start(self, run: RunContext) -> None:  # noqa: B027
        """This runs before the model loads."""

    async def close(self) -> None:  # noqa: B027
        """This runs however the run ends, also if `start` raised."""


def source_of(*definitions: Any) -> str:
    """Return the source of the modules that define these, without comments and layout.

    Modules of rlx are left out, since an upgrade changes them. So is that of an object that `rlx.train` was given.
    """
    modules = [module for module in map(inspect.getmodule, filterfalse(given.holds, definitions)) if module]
    paths = [getattr(module, "__file__", None) or "" for module in modules if not module.__name__.startswith("rlx.")]
    return "\n".join(
        ast.unparse(ast.parse(Path(path).read_bytes())) for path in dict.fromkeys(paths) if path.endswith(".py")
    )
