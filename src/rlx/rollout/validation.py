"""Plays validation tasks, with the environment and the engines of training, and with sampling settings of their own."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from rlx.artifacts.rollouts import Rollouts, describe
from rlx.config.schema import Config
from rlx.data.mixture import Tasks
from rlx.errors import UserError
from rlx.process.concurrency import gather
from rlx.records import Group, Sampling, Task
from rlx.rollout.failures import FailureTracker
from rlx.rollout.stalls import unless_stalled
from rlx.rollout.worker import RolloutWorker
from rlx.seeds import derive_seed


class Validation:
    """This plays the validation set of a training run, and saves its rollouts."""

    def __init__(
        self, config: Config, tasks: Tasks, worker: RolloutWorker, sampling: Sampling, saved_rollouts: Rollouts
    ) -> None:
        """`sampling` is that of training."""
        self._config = config
        self._tasks = tasks
        self._worker = worker
        self._sampling = sampling
        self._saved_rollouts = saved_rollouts
        self.group_size = config.validation.samples_per_prompt

    async def play(self, step: int) -> list[Group]:
        config = self._config
        tasks = (self._tasks[index] for index in config.validation.indices(len(self._tasks)))
        failures = FailureTracker(self.group_size, config.rollout)
        groups = await play_groups(config, tasks, self._worker, self._sampling, failures)
        require_an_episode(groups)
        self._saved_rollouts.write(step, rollout_lines(config, groups), validation=True)
        return groups


async def play_groups(
    config: Config, tasks: Iterable[Task], worker: RolloutWorker, sampling: Sampling, failures: FailureTracker
) -> list[Group]:
    """Play all tasks at once, under the `validation` keys. `failures` holds those of the groups before them."""
    validation = config.validation
    sampling = replace(sampling, temperature=validation.temperature, top_p=validation.top_p, top_k=validation.top_k)
    sampling = replace(sampling, return_kept_sets=False)  # only training replays them
    seed = derive_seed(config.run.seed, "validation")  # the same at every step, so that only the weights differ

    async def play_all() -> list[Group]:
        playing = [
            asyncio.create_task(worker.play_group(task, 0, validation.samples_per_prompt, sampling, seed))
            for task in tasks
        ]
        *groups, _ = await gather(*playing, _watch_failures(playing, failures))
        return groups

    return await unless_stalled(play_all(), worker, config)


async def _watch_failures(playing: Sequence[asyncio.Task[Group]], failures: FailureTracker) -> None:
    """Look at the groups in order as they end, so that a dead grader stops the run early."""
    for group in playing:
        failures = failures.after([await group])


def rollout_lines(config: Config, groups: Sequence[Group]) -> list[dict[str, Any]]:
    with_tokens = config.run.save_tokens
    return [describe(group, trajectory, with_tokens) for group in groups for trajectory in group.trajectories]


def require_an_episode(groups: Sequence[Group]) -> None:
    if any(group.trajectories for group in groups):
        return
    if failed := next((group for group in groups if group.failures), None):
        raise UserError(
            "Every validation episode failed. Fix the cause, which is shown in full above. "
            f"The first was on {failed.task.origin}: {failed.failures[0]}"
        )
    raise UserError("Every validation prompt is too long to leave room for an answer. Raise model.max_seq_len.")
