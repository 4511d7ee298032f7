"""Validation: the same environment and engine as training, with its own sampling."""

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
from rlx.rollout.failures import FailureWatch
from rlx.rollout.worker import RolloutWorker
from rlx.seeds import derive_seed


async def validate(
    config: Config, tasks: Tasks, episodes: RolloutWorker, sampling: Sampling, rollouts: Rollouts, step: int
) -> list[Group]:
    groups = await play(config, (tasks[index] for index in config.validation.places(len(tasks))), episodes, sampling)
    require_any(groups)
    rollouts.write(step, lines_of(config, groups), validation=True)
    return groups


async def play(
    config: Config,
    tasks: Iterable[Task],
    episodes: RolloutWorker,
    sampling: Sampling,
    earlier: FailureWatch | None = None,
) -> list[Group]:
    """All at once, and looked at in order, so that a dead grader shows early. `earlier` is from those before."""
    own = config.validation
    sampling = replace(sampling, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k)
    seed = derive_seed(config.run.seed, "validation")  # the same at every step, so that only the weights differ
    playing = [
        asyncio.create_task(episodes.play_group(task, 0, own.samples_per_prompt, sampling, seed)) for task in tasks
    ]

    async def watch() -> None:
        failures = earlier or FailureWatch(own.samples_per_prompt, config.rollout)
        for task in playing:
            failures = failures.after([await task])

    return (await gather(*playing, watch()))[:-1]


def lines_of(config: Config, groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [describe(group, own, config.run.save_tokens) for group in groups for own in group.trajectories]


def require_any(groups: Sequence[Group]) -> None:
    if any(group.trajectories for group in groups):
        return
    if failed := next((group for group in groups if group.failures), None):
        raise UserError(
            "Every validation episode failed. Fix the cause, which is shown in full above. "
            f"The first was on {failed.task.origin}: {failed.failures[0]}"
        )
    raise UserError("Every validation prompt is too long to leave room for an answer. Raise model.max_seq_len.")
