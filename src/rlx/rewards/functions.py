"""The user's functions as graders: of one completion, or of a batch as TRL calls them."""

import logging
import os
import sys
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.rewards import RewardConfig
from rlx.envs.function import RewardFunction
from rlx.process.concurrency import gather
from rlx.process.link import Launch
from rlx.process.pool import KillablePool
from rlx.process.shared import DisturbedError, SharedProcess
from rlx.process.user_modules import Source, imported_sources
from rlx.records import Task, Trajectory
from rlx.rewards.base import Grader
from rlx.rewards.host import FunctionHost, Outcome
from rlx.rewards.trl_arguments import trl_arguments
from rlx.rollout.causes import ReportedError
from rlx.rollout.scores import Verdict

log = logging.getLogger(__name__)


class Hosts:
    """Starts the processes of a run's functions, each with the user's code as it was when the run began."""

    def __init__(self, functions: Sequence[RewardFunction], sources: Mapping[str, Source]) -> None:
        """`sources` are those that the run has kept already."""
        self.sources = {**imported_sources(sources), **sources} if functions else {}
        # All of the run's variables, those of Slurm too. Unbuffered, since a killed process would lose what it printed.
        self._variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
        self._threaded = list(dict.fromkeys(function.path for function in functions if not function.takes_batches))
        # Functions of one completion share a process, and so the state of their modules.
        self.shared = SharedProcess(Launch("reward process", variables=self._variables), self._host(self._threaded))

    def pool(self, path: str, size: int, timeout: float) -> KillablePool:
        return KillablePool(f"reward function {path}", self._host([path]), size, timeout, variables=self._variables)

    async def start(self) -> None:
        if self._threaded:
            await self.shared.start()

    def _host(self, paths: Sequence[str]) -> partial[FunctionHost]:
        return partial(FunctionHost, paths, list(sys.path), self.sources)


class FunctionGrader(Grader):
    """A function of one completion runs in a thread of the shared process, unless it needs a process to itself."""

    def __init__(self, name: str, config: RewardConfig, function: RewardFunction, hosts: Hosts, limit: str) -> None:
        """`limit` is the key that sets the timeout."""
        super().__init__(name, config)
        self._function, self._hosts, self._limit = function, hosts, limit
        self._pool = hosts.pool(function.path, self._processes(), config.timeout)
        self._needs_main_thread = False

    async def grade(self, task: Task, trajectories: Sequence[Trajectory]) -> list[Verdict]:
        return await gather(*(self._grade_one(task, trajectory) for trajectory in trajectories))

    def source_code(self) -> str:
        return self._function.source_code()

    def definitions(self) -> list[object]:
        return self._function.definitions()

    async def close(self) -> None:
        await self._pool.close()

    def _processes(self) -> int:
        return min(self.config.max_concurrent, max(os.cpu_count() or 1, 8))  # these may wait rather than compute

    async def _grade_one(self, task: Task, trajectory: Trajectory) -> Verdict:
        arguments = self._function.path, trajectory.completion, task.row
        is_suspect = False

        async def score() -> Outcome:
            nonlocal is_suspect
            if not (is_suspect or self._needs_main_thread):
                try:
                    if outcome := await self._in_thread(arguments):
                        return outcome
                except DisturbedError:  # alone, it shows whether it was to blame
                    is_suspect = True
            return await self._pool.call("score", *arguments)

        verdicts = await self.tried(lambda: self._verdicts(score()))
        return verdicts if isinstance(verdicts, Exception) else verdicts[0]

    async def _in_thread(self, arguments: tuple[object, ...]) -> Outcome | None:
        """None if the function turns out to need a main thread."""
        outcome = await self._hosts.shared.call(
            "score_in_thread", *arguments, timeout=self.config.timeout, cancellable=self._function.is_async
        )
        if not outcome.needs_main_thread:
            return outcome
        if not self._needs_main_thread:
            log.info("%s uses signals, so from now on each call of it has a process to itself.", self._function.path)
        self._needs_main_thread = True
        return None

    async def _verdicts(self, calling: Awaitable[Outcome]) -> list[Verdict]:
        try:
            outcome = await calling
        except TimeoutError:
            raise TimeoutError(
                f"{self._function.path} was stuck for {self._limit}={self.config.timeout:g} seconds, and was ended. "
                "Look for an endless loop or wait, or raise that limit."
            ) from None
        for name, source in outcome.sources.items():
            self._hosts.sources.setdefault(name, source)
        if outcome.failure:
            raise ReportedError(outcome.failure)
        return list(outcome.rewards)


class BatchGrader(FunctionGrader):
    """A function of TRL's runs on a main thread, as it does there."""

    needs_group = True

    def start(self, tokenizer: ModelTokenizer, steps: int, columns: Sequence[str]) -> None:
        self._tokenizer, self._steps, self._columns = tokenizer, steps, columns

    async def grade(self, task: Task, trajectories: Sequence[Trajectory]) -> list[Verdict]:
        arguments = trl_arguments(self._tokenizer, task, trajectories, self._steps, self._columns)
        verdicts = await self.tried(
            lambda: self._verdicts(self._pool.call("score_batch", self._function.path, arguments))
        )
        return [verdicts] * len(trajectories) if isinstance(verdicts, Exception) else verdicts

    def _processes(self) -> int:
        return min(self.config.max_concurrent, os.cpu_count() or 1)
