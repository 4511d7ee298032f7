"""Writes checkpoints while training goes on, one at a time."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.rollout_buffer import write_rollout_buffer
from rlx.artifacts.run_folder import RunFolder
from rlx.config.schema import Config
from rlx.errors import first_line
from rlx.process.concurrency import cancel
from rlx.records import Group

log = logging.getLogger(__name__)


class Weights(Protocol):
    async def save(self, folder: Path) -> None: ...

    async def saved(self) -> None: ...

    async def load(self, folder: Path) -> None: ...


class Saver:
    def __init__(
        self, config: Config, folder: RunFolder, weights: Mapping[str, Weights], took: Callable[[float], None]
    ) -> None:
        self._config, self._folder, self._weights, self._took = config, folder, weights, took
        self._writing: asyncio.Task[None] | None = None

    async def begin(self, state: RunState, rollout_buffer: Mapping[int, Group]) -> None:
        """Returns once the weights are free to change."""
        await self.finish()
        copied = asyncio.Event()
        self._writing = asyncio.create_task(self._write(copy.deepcopy(state), rollout_buffer, copied))
        waiting = asyncio.create_task(copied.wait())
        # The ranks are watched for stalls, which ends this wait.
        await asyncio.wait([self._writing, waiting], return_when=asyncio.FIRST_COMPLETED)
        await cancel([waiting])
        await self.check()

    async def check(self) -> None:
        """Raise the error of a save that has failed meanwhile."""
        if self._writing and self._writing.done():
            await self.finish()

    async def finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def close(self) -> None:
        """For a run that fails for another reason: a save that has begun may still succeed."""
        try:
            await self.finish()
        except Exception as error:
            log.warning("The last checkpoint was not completed: %s", first_line(error))

    async def _write(self, state: RunState, rollout_buffer: Mapping[int, Group], copied: asyncio.Event) -> None:
        start, checkpoints = time.monotonic(), self._folder.checkpoints

        async def save_weights(folder: Path) -> None:
            for name, weights in self._weights.items():
                await weights.save(folder / name)
            copied.set()
            for weights in self._weights.values():
                await weights.saved()

        await checkpoints.save(state, save_weights)
        if rollout_buffer:  # afterwards, since a checkpoint is whole without it
            identity = self._folder.manifest["identity"]
            await asyncio.to_thread(
                write_rollout_buffer, checkpoints.rollout_buffer(state.step), rollout_buffer, identity
            )
        await asyncio.to_thread(self._folder.prune, self._config)
        self._took(time.monotonic() - start)
