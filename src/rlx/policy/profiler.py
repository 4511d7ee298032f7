"""Traces the steps that `run.profile` names."""

from collections.abc import Collection
from pathlib import Path

from rlx.policy.worker_group import WorkerGroup


class Profiler:
    """This runs torch's profiler on each rank, which also sees an engine that shares the rank's process."""

    def __init__(self, ranks: WorkerGroup, steps: Collection[int], folder: Path) -> None:
        self._ranks = ranks
        self._steps = steps
        self._folder = folder
        self._traced_step: int | None = None

    async def begin_step(self, step: int) -> None:
        if step in self._steps:
            await self._ranks.call("start_profile")
            self._traced_step = step

    async def end_step(self) -> None:
        if self._traced_step is None:
            return
        self._folder.mkdir(exist_ok=True)
        await self._ranks.call("stop_profile", self._folder / f"step_{self._traced_step}")
        self._traced_step = None
