"""Writes checkpoints while training goes on."""

import asyncio
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Protocol

from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.checksums import ChecksumsOf
from rlx.artifacts.run_folder import RunFolder
from rlx.config.schema import Config
from rlx.errors import first_line
from rlx.process.concurrency import cancel
from rlx.records import Group

log = logging.getLogger(__name__)


class Saveable(Protocol):
    """This is a trained model, which begins to write itself in `save` and is done when `saved` returns."""

    async def save(self, folder: Path) -> None: ...

    async def saved(self) -> None: ...


class CheckpointSaver:
    """This writes one checkpoint at a time in the background, and then deletes those that are no longer kept."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        models: Mapping[str, Saveable],
        checksums_of: ChecksumsOf,
        note_duration: Callable[[float], None],
        rollouts_written: Callable[[], Awaitable[None]],
        write_buffer: Callable[[int, Mapping[int, Group]], Awaitable[None]],
    ) -> None:
        """Each of the `models` is saved in the subfolder of its name. `note_duration` gets each save's seconds.

        `rollouts_written` returns once the rollouts of the steps so far are on the disk. `write_buffer` adds a
        rollout buffer to the checkpoint of a step.
        """
        self._config = config
        self._folder = folder
        self._models = models
        self._checksums_of = checksums_of
        self._note_duration = note_duration
        self._rollouts_written = rollouts_written
        self._write_buffer = write_buffer
        self._writing: asyncio.Task[None] | None = None

    async def begin(self, state: RunState, rollout_buffer: Mapping[int, Group]) -> None:
        """Begin a checkpoint, and return once the weights are free to change."""
        await self.wait()
        copied = asyncio.Event()
        self._writing = asyncio.create_task(self._write(copy.deepcopy(state), rollout_buffer, copied))
        waiting = asyncio.create_task(copied.wait())
        # The ranks are watched for stalls, which ends this wait.
        await asyncio.wait([self._writing, waiting], return_when=asyncio.FIRST_COMPLETED)
        await cancel([waiting])
        await self.raise_if_failed()

    async def raise_if_failed(self) -> None:
        """Raise the error of a save that has failed meanwhile."""
        if self._writing and self._writing.done():
            await self.wait()

    async def wait(self) -> None:
        """Return once the checkpoint that was begun is complete."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def close(self) -> None:
        """Wait for a save that has begun, which may still succeed in a run that fails for another reason."""
        try:
            await self.wait()
        except Exception as error:
            log.warning("The last checkpoint was not completed: %s", first_line(error))

    async def _write(self, state: RunState, rollout_buffer: Mapping[int, Group], copied: asyncio.Event) -> None:
        start, checkpoints = time.monotonic(), self._folder.checkpoints

        async def save_models(folder: Path) -> None:
            for name, model in self._models.items():
                await model.save(folder / name)
            copied.set()
            try:
                await self._rollouts_written()  # a resume from here would never write them again
            finally:
                for model in self._models.values():
                    await model.saved()

        await checkpoints.save(state, save_models, self._checksums_of)
        if rollout_buffer:  # afterwards, since a checkpoint is complete without it
            await self._write_buffer(state.step, rollout_buffer)
        await asyncio.to_thread(self._folder.prune, self._config)
        self._note_duration(time.monotonic() - start)
