"""Plays validation tasks, with the environment and the engines of training, and with sampling settings of their own."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rlx.artifacts.rollout_writer import RolloutWriter
from rlx.config.schema import Config
from rlx.data.mixture import Tasks
from rlx.errors import UserError
from rlx.process.concurrency import gather
from rlx.records import Group, Sampling, Task
from rlx.rollout.failures import FailureTracker
from rlx.rollout.groups import GroupPlayer
from rlx.rollout.stalls import unless_stalled
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)


class Validation:
    """This plays the validation set of a training run, and saves its rollouts."""

    def __init__(
        self, config: Config, tasks: Tasks, worker: GroupPlayer, sampling: Sampling, writer: RolloutWriter
    ) -> None:
        """`sampling` is that of training."""
        self._config = config
        self._tasks = tasks
        self._worker = worker
        self._sampling = sampling
        self._writer = writer
        self.group_size = config.validation.samples_per_prompt

    async def play(self, step: int) -> list[Group]:
        config = self._config
        tasks = (self._tasks[index] for index in config.validation.indices(len(self._tasks)))
        failures = FailureTracker(self.group_size, config.rollout)
        groups = await play_groups(config, tasks, self._worker, self._sampling, failures, step)
        require_an_episode(groups)
        await self._writer.write_validation(step, groups)
        return groups


async def play_groups(
    config: Config,
    tasks: Iterable[Task],
    worker: GroupPlayer,
    sampling: Sampling,
    failures: FailureTracker,
    step: int = 0,
) -> list[Group]:
    """Play all tasks at once, under the `validation` keys. `failures` holds those of the groups before them.

    `step` counts the training steps that are done.
    """
    validation = config.validation
    sampling = replace(sampling, temperature=validation.temperature, top_p=validation.top_p, top_k=validation.top_k)
    sampling = replace(sampling, return_kept_sets=False, return_routes=False)  # only training replays them
    seed = derive_seed(config.run.seed, "validation")  # the same at every step, so that only the weights differ

    async def play_all() -> list[Group]:
        size = validation.samples_per_prompt
        playing = [
            asyncio.create_task(worker.play_group(task, 0, size, sampling, seed, step=step, split="validation"))
            for task in tasks
        ]
        *groups, _ = await gather(*playing, _watch_failures(playing, failures))
        return groups

    groups = await unless_stalled(play_all(), worker, config)
    if any(group.outcome == "skipped" for group in groups):
        log.warning(
            "The environment skipped validation tasks. val/reward leaves them out, and val/reward_floor counts them "
            'as wrong. To play them all, raise rlx.Skip only where chat.split == "train".'
        )
    return groups


async def _watch_failures(playing: Sequence[asyncio.Task[Group]], failures: FailureTracker) -> None:
    """Look at the groups in order as they end, so that a dead grader stops the run early."""
    for group in playing:
        failures = failures.after([await group])


def require_an_episode(groups: Sequence[Group]) -> None:
    if any(group.trajectories for group in groups):
        return
    if skipped := next((group for group in groups if group.outcome == "skipped"), None):
        raise UserError(
            f"No validation task has a score, since the environment skipped them, such as {skipped.task.origin}. "
            'Raise rlx.Skip only where chat.split == "train".'
        )
    if failed := next((group for group in groups if group.failures), None):
        raise UserError(
            "Every validation episode failed. Fix the cause, which is shown in full above. "
            f"The first was on {failed.task.origin}: {failed.failures[0]}"
        )
    raise UserError("Every validation prompt is too long to leave room for an answer. Raise model.max_seq_len.")
