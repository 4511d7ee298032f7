"""Writes and reads the files that hold episodes: a step's rollouts, and a checkpoint's rollout buffer.

Where rollout workers leave a part of each episode in Ray's object store, one of them handles that part.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.artifacts import files, rollout_buffer
from rlx.artifacts.folder_lock import FolderLostError
from rlx.artifacts.rollouts import Rollout, RolloutFile, append_with_kept_sets, describe
from rlx.artifacts.run_folder import RunFolder
from rlx.errors import RunError
from rlx.process.worker import Handle
from rlx.records import Group, KeptSets, Task

log = logging.getLogger(__name__)

TaskAt = Callable[[int], tuple[int, Task]]  # from a cursor in the data to its epoch and its task
# It does the work with one rollout worker, and begins it again with another if that one dies.
WithWorker = Callable[[Callable[[Handle], Awaitable[Any]]], Awaitable[Any]]


class EpisodeFiles:
    """This handles the files in the driver's threads. The `step` of a buffer is that of its checkpoint."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    async def write_rollouts(self, file: RolloutFile) -> None:
        await self._folder.rollouts.write_in_thread(file)

    async def write_buffer(self, step: int, groups: Mapping[int, Group]) -> None:
        path = self._folder.checkpoints.rollout_buffer(step)
        await asyncio.to_thread(rollout_buffer.write_rollout_buffer, path, groups, self._identity)

    async def read_buffer(self, step: int, task_at: TaskAt) -> dict[int, Group]:
        path = self._folder.checkpoints.rollout_buffer(step)
        return rollout_buffer.read_rollout_buffer(path, self._identity, task_at)

    @property
    def _identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = self._folder.manifest["identity"]
        return identity


class EpisodeFilesByWorkers(EpisodeFiles):
    """This has rollout workers handle the files that hold bulk.

    The driver turns all else into JSON, since a reward's `info` may hold objects that cannot be sent. It also gives
    each file its name, since it holds the folder's lock, and a worker that it has given up may still be writing.
    """

    def __init__(self, folder: RunFolder, with_worker: WithWorker) -> None:
        super().__init__(folder)
        self._with_worker = with_worker

    async def write_rollouts(self, file: RolloutFile) -> None:
        if not (file.with_tokens and any(rollout.trajectory.kept_sets for rollout in file.rollouts)):
            await super().write_rollouts(file)
            return

        async def write(worker: Handle, path: Path) -> None:
            # A group at a time, so that the worker never holds the kept sets of a whole step.
            for _, rollouts in itertools.groupby(file.rollouts, lambda rollout: id(rollout.group)):
                lines = await asyncio.to_thread(_lines_and_kept_sets, list(rollouts))
                await worker.call("run_in_thread", append_with_kept_sets, path, lines)
            await worker.call("run_in_thread", files.sync, path)

        await self._write(self._folder.rollouts.path(file.step, file.validation), write)

    async def write_buffer(self, step: int, groups: Mapping[int, Group]) -> None:
        """The checkpoint is complete without its buffer, so the run goes on if no worker can fetch and write that."""
        arrays = await asyncio.to_thread(rollout_buffer.to_arrays, groups, self._identity)
        try:
            await self._write(
                self._folder.checkpoints.rollout_buffer(step),
                lambda worker, path: worker.call("run_in_thread", rollout_buffer.save_arrays, arrays, path),
            )
        except FolderLostError:
            raise
        except RunError as error:
            log.warning(
                "The checkpoint of step %d has no rollout buffer, so a resume from it plays %d groups again. %s",
                *(step, len(groups), error),
            )

    async def read_buffer(self, step: int, task_at: TaskAt) -> dict[int, Group]:
        path = self._folder.checkpoints.rollout_buffer(step).absolute()
        if not path.exists():
            return {}

        async def read(worker: Handle) -> dict[str, Any]:
            arrays: dict[str, Any]
            arrays, bulk_names = await worker.call("run_in_thread", rollout_buffer.load_without_bulk, path)
            for names in bulk_names:  # each group's is an object of its own, which goes when the group is trained
                arrays |= await worker.call("run_in_thread", rollout_buffer.load_bulk, path, names)
            return arrays

        return rollout_buffer.from_arrays(await self._with_worker(read), self._identity, task_at)

    async def _write(self, path: Path, write: Callable[[Handle, Path], Awaitable[None]]) -> None:
        async def attempt(worker: Handle) -> None:
            self._folder.check_lock()
            path.parent.mkdir(exist_ok=True)
            with files.new_file_of_other_process(path.absolute()) as temporary:
                try:
                    await write(worker, temporary)
                finally:
                    self._folder.check_lock()  # if the folder is lost, any other error follows from that

        await self._with_worker(attempt)


def _lines_and_kept_sets(rollouts: Sequence[Rollout]) -> list[tuple[str, KeptSets | None]]:
    lines = []
    for rollout in rollouts:
        without_sets = replace(rollout.trajectory, kept_sets=None)
        line = describe(rollout.group, without_sets, with_tokens=True, **rollout.training)
        lines.append((files.json_line(line), rollout.trajectory.kept_sets))
    return lines
