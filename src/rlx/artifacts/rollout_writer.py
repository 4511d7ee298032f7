"""Chooses the rollouts to save, and writes them while the run goes on."""

import asyncio
import itertools
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from rlx.artifacts.rollouts import GROUPS_IN_STEP, Rollout, RolloutFile
from rlx.config.sections import RunConfig
from rlx.errors import first_line
from rlx.process.concurrency import finish_despite_cancellation
from rlx.records import Group, ScoredEpisode
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

WriteFile = Callable[[RolloutFile], Awaitable[None]]  # returns once the file is complete and on the disk


class RolloutWriter:
    """This writes one file of rollouts at a time. Once a step's file has failed, every later wait raises its error."""

    def __init__(self, config: RunConfig, write_file: WriteFile) -> None:
        self._config = config
        self._write_file = write_file
        self._latest: asyncio.Task[None] | None = None
        self._before_latest: asyncio.Task[None] | None = None
        self._has_raised = False

    def begin_training(self, step: int, episodes: Sequence[ScoredEpisode]) -> None:
        """Have those of a step's episodes written that the config asks for. Call `make_room` before the next step."""
        every = self._config.save_rollouts_every
        if episodes and every and step % every == 0:
            file = RolloutFile(step, False, self._chosen(step, episodes), self._config.save_tokens)
            self._before_latest = self._latest
            self._latest = asyncio.create_task(self._write_after(self._before_latest, file))

    async def write_validation(self, step: int, groups: Sequence[Group]) -> None:
        """Write all of these groups, and return once they and everything before them are on the disk.

        They are never thinned, since an evaluation's scores and the test for a collapse are read from them.
        """
        await self.wait()
        rollouts = deque(Rollout(group, trajectory, {}) for group in groups for trajectory in group.trajectories)
        file = RolloutFile(step, True, rollouts, self._config.save_tokens)
        await finish_despite_cancellation(self._write_file(file))

    async def make_room(self) -> None:
        """Return once only the latest file can be unfinished, so that rollouts cannot pile up behind a slow disk."""
        await self._wait_for(self._latest if self._latest and self._latest.done() else self._before_latest)

    async def wait(self) -> None:
        """Return once every file that was begun before this call is on the disk."""
        await self._wait_for(self._latest)

    async def close(self) -> None:
        """Wait for what has begun, so that nothing writes to the folder once the run has let go of it."""
        has_raised = self._has_raised
        try:
            await self.wait()
        except Exception as error:
            if not has_raised:
                log.warning("The last rollouts were not saved: %s", first_line(error))

    async def _wait_for(self, writing: asyncio.Task[None] | None) -> None:
        try:
            if writing:
                await asyncio.shield(writing)  # a checkpoint needs the file even if this wait is cancelled
        except Exception:
            self._has_raised = True
            raise

    async def _write_after(self, earlier: asyncio.Task[None] | None, file: RolloutFile) -> None:
        if earlier:
            await earlier
        await self._write_file(file)

    def _chosen(self, step: int, episodes: Sequence[ScoredEpisode]) -> deque[Rollout]:
        """Return all episodes, or those of a random sample of whole groups. The first groups would favour a source."""
        groups = [list(members) for _, members in itertools.groupby(episodes, key=lambda episode: id(episode.group))]
        limit = self._config.save_rollout_groups
        if limit is None or len(groups) <= limit:
            return deque(map(Rollout.trained, episodes))
        drawn = random.Random(derive_seed(self._config.seed, "saved rollouts", step)).sample(range(len(groups)), limit)
        of_sample = {GROUPS_IN_STEP: len(groups)}
        return deque(Rollout.trained(episode, **of_sample) for index in sorted(drawn) for episode in groups[index])
