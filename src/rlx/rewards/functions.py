"""This module defines the graders that call a user's function: on one completion, or on a batch as TRL does."""

import logging
import os
from collections.abc import Awaitable, Sequence

from rlx.config.given import is_given
from rlx.config.rewards import ENV_REWARD, RewardEntry
from rlx.process.concurrency import gather
from rlx.process.pool import KillablePool
from rlx.process.shared import DisturbedError
from rlx.records import Episode, Task
from rlx.rewards.base import Grader, GraderContext
from rlx.rewards.host import CallResult
from rlx.rewards.in_driver import InDriverCalls
from rlx.rewards.loading import RewardFunction
from rlx.rewards.processes import RewardProcesses
from rlx.rewards.trl_arguments import trl_arguments
from rlx.rollout.causes import ReportedError
from rlx.rollout.scores import RewardResult

log = logging.getLogger(__name__)


def function_grader(name: str, config: RewardEntry, processes: RewardProcesses) -> Grader:
    """Load the entry's function, and return the grader that suits its signature."""
    function = RewardFunction.of(name, config)
    grader_class = BatchGrader if function.takes_batches else CompletionGrader
    return grader_class(name, config, processes, function)


class _FunctionGrader(Grader):
    """This is a grader that calls a user's function: in other processes, unless it was given as an object."""

    _processes_on_any_machine: int  # its pool may have so many, or one for each core if that is more

    def __init__(self, name: str, config: RewardEntry, processes: RewardProcesses, function: RewardFunction) -> None:
        super().__init__(name, config)
        self.user_code = function.user_code
        self._function = function
        self._processes = processes
        self._timeout = config.timeout
        most_processes = max(os.cpu_count() or 1, self._processes_on_any_machine)
        self._is_given = is_given(function.path)
        self._pool: KillablePool | InDriverCalls
        if self._is_given:
            self._pool = InDriverCalls(function.load(), config.timeout)
        else:
            self._pool = processes.add(function, min(config.max_concurrent, most_processes), config.timeout)

    async def close(self) -> None:
        await self._pool.close()

    async def _rewards_of(self, call: Awaitable[CallResult]) -> list[RewardResult]:
        """Wait for a call in a reward process, and raise here what went wrong there."""
        try:
            result = await call
        except TimeoutError:
            key = "rollout.timeout" if self.name == ENV_REWARD else f"{self.key}.timeout"
            raise TimeoutError(
                f"{self._function.path} was stuck for {key}={self._timeout:g} seconds, and was ended. "
                "Look for an endless loop or wait, or raise that limit."
            ) from None
        for name, source in result.sources.items():
            self._processes.sources.setdefault(name, source)
        if result.failure:
            raise ReportedError(result.failure)
        return list(result.rewards)


class CompletionGrader(_FunctionGrader):
    """This grader calls f(completion, row) in a thread of the shared process, unless it needs a process to itself."""

    _processes_on_any_machine = 8  # these functions may wait rather than compute
    _needs_main_thread = False

    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        return await gather(*(self._grade_one(task, episode) for episode in episodes))

    async def _grade_one(self, task: Task, episode: Episode) -> RewardResult:
        arguments = (self._function.id, episode.completion, task.row)
        may_have_broken_shared_process = False

        async def score() -> CallResult:
            nonlocal may_have_broken_shared_process
            if not (self._is_given or may_have_broken_shared_process or self._needs_main_thread):
                try:
                    if result := await self._in_thread(arguments):
                        return result
                except DisturbedError:  # alone, it shows whether it was to blame
                    may_have_broken_shared_process = True
            return await self._pool.call("score", *arguments)

        rewards = await self.with_retries(lambda: self._rewards_of(score()))
        return rewards if isinstance(rewards, Exception) else rewards[0]

    async def _in_thread(self, arguments: tuple[object, ...]) -> CallResult | None:
        """Returns None if the function turns out to need a main thread."""
        result = await self._processes.shared.call(
            "score_in_thread", *arguments, timeout=self._timeout, cancellable=self._function.is_async
        )
        if not result.needs_main_thread:
            return result
        if not self._needs_main_thread:
            log.info("%s uses signals, so from now on each call of it has a process to itself.", self._function.path)
        self._needs_main_thread = True
        return None


class BatchGrader(_FunctionGrader):
    """This grader calls a function written for TRL with an entire group, on a main thread as TRL does."""

    scores_whole_group = True
    _processes_on_any_machine = 1
    _context: GraderContext  # from `start` on

    async def start(self, context: GraderContext) -> None:
        self._context = context

    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        context = self._context
        arguments = trl_arguments(context.tokenizer, task, episodes, context.config.run.steps, context.columns)
        rewards = await self.with_retries(
            lambda: self._rewards_of(self._pool.call("score_batch", self._function.id, arguments))
        )
        return [rewards] * len(episodes) if isinstance(rewards, Exception) else rewards
