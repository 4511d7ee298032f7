"""Starts the rollout workers, and sends them what they need to build the run's environments."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlx.builder.environments import run_context
from rlx.builder.experiment import Experiment
from rlx.builder.worker_process import WorkerProcess, WorkerSetup
from rlx.cluster.placement import Placement
from rlx.config import given
from rlx.config.sections import EndpointConfig
from rlx.config.workers import WorkerPlace
from rlx.data.loading import sets_of
from rlx.envs.hooks import EnvHooks
from rlx.envs.in_driver import direct_episodes
from rlx.errors import users_code
from rlx.process.timeouts import fair_timeout
from rlx.process.user_modules import UserModules
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Group, Metrics, Task, required
from rlx.rollout.endpoint import BehindRouter
from rlx.rollout.pool import WorkerPool
from rlx.rollout.router_process import RouterProcess

_CLOSE_SECONDS = 30


async def start_workers(
    experiment: Experiment,
    placement: Placement,
    folder: Path,
    today: datetime,
    env_state: dict[str, Any] | None,
    cleanup: AsyncExitStack,
) -> WorkerPool:
    config, count = experiment.config, experiment.rollout_workers
    modules = experiment.user_modules
    setup = WorkerSetup(
        config,
        folder,
        today,
        UserModules({**experiment.reward_manager.sources, **modules.sources}, modules.search_path),
        dict(os.environ),
        _pickled_envs(experiment),
        _checked_tasks(experiment),
        experiment.columns(),
        validates=bool(experiment.data.validation),
    )

    directed = experiment.environments.directed_by_driver
    has_fixed_address = bool(config.endpoint.port) or config.endpoint.host != EndpointConfig.host
    router = await RouterProcess.start(config, cleanup) if directed or has_fixed_address else None
    for env in directed:
        cleanup.push_async_callback(env.close)
        with users_code("The environment"):
            await env.start(run_context(config, folder, required(router).base_url, validates=setup.validates))
    experiment.check_names()

    async def start(place: WorkerPlace) -> Handle:
        worker = await placement.start_rollout_worker(
            place.index, place.node, place.count_on_node, partial(WorkerProcess, place)
        )
        try:
            behind = router and BehindRouter(place, placement.address_of(place.node), router.public_origin)
            origin = await worker.call("start", setup, behind)
            if router:
                await router.call("set_worker", place.index, origin)
        except BaseException:
            try:
                with suppress(TimeoutError, WorkerDiedError):  # `Env.close` runs also if `start` raised
                    async with fair_timeout(_CLOSE_SECONDS):
                        await worker.call("close")
            finally:
                await worker.close()
            raise
        return worker

    places = [WorkerPlace(index, count, config.cluster.nodes) for index in range(count)]
    pool = WorkerPool(
        [partial(start, place) for place in places],
        env_state,
        max_restarts=config.cluster.max_restarts,
        serve=partial(direct_episodes, experiment.env) if directed else None,
    )
    cleanup.push_async_callback(pool.close)
    if router:
        pool.in_background(router.watch())
    await pool.start()
    return pool


class WorkersEnvs:
    """These are the environments in the workers, as the loops see them. The driver's own copies tell what they need."""

    def __init__(self, pool: WorkerPool, hooks: EnvHooks) -> None:
        self._pool = pool
        self._hooks = hooks

    async def on_step(self, step: int, groups: Sequence[Group]) -> Metrics:
        scored = self._hooks.scored_groups(groups)
        return await self._pool.on_step(step, scored) if scored else {}

    async def current_state(self) -> dict[str, Any]:
        return await self._pool.env_state() if self._hooks.has_state else {}


def _pickled_envs(experiment: Experiment) -> bytes:
    """Return the environments and the tools that `rlx.train` was given."""
    parts = [part for env in experiment.environments.owners.values() for part in (type(env), *env._tool_functions)]
    objects = {
        path: each
        for path, each in given.provided().items()
        if any(part is each.value or part is each.user_class for part in parts)
    }
    return given.pickled(objects, "An environment or a tool of this call", "the rollout workers")


def _checked_tasks(experiment: Experiment) -> dict[str, list[Task]]:
    data, owners = experiment.data, experiment.environments.owners
    checked: dict[str, list[Task]] = {}
    for tasks in (data.train, data.validation, data.played_validation):
        for source, task_set in sets_of(tasks).items():
            if task_set.is_played:
                every_task = (task_set[index] for index in range(len(task_set)))
                checked.setdefault(source, []).extend(owners[source]._tasks_with_notes(every_task))
    return checked
