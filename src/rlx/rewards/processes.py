"""Starts the child processes in which a run's reward functions are called."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rlx.process.link import Launch
from rlx.process.pool import KillablePool
from rlx.process.shared import SharedProcess
from rlx.process.user_modules import Source, imported_sources
from rlx.rewards.host import FunctionHost
from rlx.rewards.loading import RewardFunction


class RewardProcesses:
    """These are the processes of a run's reward functions.

    Each imports the user's code as it was when the run began.
    """

    def __init__(self, sources: Mapping[str, Source]) -> None:
        """`sources` are the user's modules that the run has kept from before a restart."""
        # A process is sent these three as they are at its start, so they are only ever changed in place.
        self.sources = dict(sources)
        self._search_path: list[str] = []
        self._shared_functions: dict[str, Callable[[], Any]] = {}
        # All of the run's variables, those of Slurm too. Unbuffered, since a killed process would lose what it printed.
        self._variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
        # Functions of one completion share a process, and so the state of their modules.
        launch = Launch("reward process", variables=self._variables)
        self.shared = SharedProcess(launch, self._host(self._shared_functions))

    def add(self, function: RewardFunction, pool_size: int, timeout: float) -> KillablePool:
        """Keep the code of a function that was just loaded. Returns a pool in which each call of it runs alone."""
        self.sources.update(imported_sources(self.sources))
        self._search_path[:] = sys.path
        if not function.takes_batches:
            self._shared_functions[function.id] = function.load
        host = self._host({function.id: function.load})
        return KillablePool(f"reward function {function.path}", host, pool_size, timeout, variables=self._variables)

    async def start(self) -> None:
        if self._shared_functions:
            await self.shared.start()

    async def close(self) -> None:
        await self.shared.close()

    def _host(self, functions: Mapping[str, Callable[[], Any]]) -> partial[FunctionHost]:
        return partial(FunctionHost, functions, self._search_path, self.sources)
