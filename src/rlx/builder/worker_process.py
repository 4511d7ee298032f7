"""What runs in a rollout worker's actor: its own environments, chat format, endpoint and reward functions."""

import asyncio
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rlx.builder.environments import Environments, run_context
from rlx.bulk import as_bulk
from rlx.chat.format import ChatFormat
from rlx.config import given
from rlx.config.schema import Config
from rlx.config.workers import WorkerPlace
from rlx.data.loading import replay_generation
from rlx.envs.hooks import EnvHooks
from rlx.envs.in_driver import DirectedEpisodes, StandIn
from rlx.errors import users_code
from rlx.generation.router import EngineRouter, Replicas
from rlx.models.download import build_with_model, hub_id
from rlx.process.calls import call
from rlx.process.log_forwarding import Logged, LogSender
from rlx.process.serve import invoke
from rlx.process.user_modules import UserModules
from rlx.records import CompressedMessages, Episode, Group, KeptSets, Metrics, ScoredGroup, Task, required
from rlx.rollout.causes import ReportedError, cause_of
from rlx.rollout.endpoint import BehindRouter, Endpoint
from rlx.rollout.groups import FAILURE_KIND, Assignment, Failed, Graded, Played
from rlx.rollout.worker import RolloutWorker

_OF_THE_MACHINE = ("RAY_", "TMPDIR", "XDG_", "RLX_HOME")


@dataclass(frozen=True)
class WorkerSetup:
    """This is all that a worker needs to build the run's environments as the driver has them."""

    config: Config
    folder: Path
    today: datetime
    user_modules: UserModules
    variables: Mapping[str, str]  # the driver's
    given_envs: bytes  # those that `rlx.train` was given, and tools, pickled
    checked_tasks: Mapping[str, Sequence[Task]]  # by source, those of which an environment took notes in `check`
    columns: Sequence[str]
    validates: bool


class WorkerProcess:
    """This is the object that the driver's `WorkerPool` calls.

    Its parts are built in `start`, so that `close` can follow a failure there.
    """

    def __init__(self, place: WorkerPlace) -> None:
        self._place = place
        self._logs = LogSender([FAILURE_KIND])
        self._engines = EngineRouter(offset=place.index / place.count)
        self._directed = DirectedEpisodes()
        self._cleanup = AsyncExitStack()
        self._hooks: EnvHooks | None = None
        self._worker: RolloutWorker | None = None

    async def start(self, setup: WorkerSetup, behind: BehindRouter | None) -> str | None:
        """Behind a router, return the origin at which that reaches this worker."""
        config, cleanup = setup.config, self._cleanup
        _add_variables(setup.variables)
        setup.user_modules.install()
        cleanup.enter_context(given.providing(pickle.loads(setup.given_envs)))
        # In a thread, since a constructor or `generate` may run an event loop of its own.
        environments = await call(self._build_environments, setup)
        chat_format = await call(build_with_model, partial(ChatFormat, today=setup.today), config.model)

        endpoint, rewards = Endpoint(config.endpoint, hub_id(config.model.name), behind), environments.reward_manager
        for part in (endpoint, environments.combined, rewards):
            cleanup.push_async_callback(part.close)
        with users_code("The environment"):
            context = run_context(config, setup.folder, endpoint.base_url, validates=setup.validates)
            await environments.combined.start(replace(context, _place=self._place))
        await rewards.start_processes()
        await rewards.start_graders(chat_format.tokenizer, config, setup.today, None, setup.columns)
        self._hooks, play = environments.hooks, environments.combined.play
        self._worker = RolloutWorker(play, self._engines, chat_format, endpoint, config.rollout, rewards)
        return await endpoint.origin() if behind else None

    def restore(self, state: Mapping[str, Any] | None) -> dict[str, Any]:
        """Give the environments this state, if there is one, and return theirs."""
        if state is not None:
            required(self._hooks).load(state)
        return required(self._hooks).state()

    def use_engines(self, replicas: Replicas) -> None:
        self._engines.use(replicas)

    async def play(self, assignment: Assignment, version: int) -> Played:
        """`version` is that of the engines' weights."""
        self._engines.version = max(self._engines.version, version)
        played = await required(self._worker).play(assignment)
        return played if isinstance(played, Group) else list(map(_for_the_driver, played))

    async def on_step(self, step: int, groups: Mapping[str, list[ScoredGroup]]) -> tuple[Metrics, dict[str, Any]]:
        hooks = required(self._hooks)
        return await hooks.call_on_step(step, groups), hooks.state()

    def env_state(self) -> tuple[None, dict[str, Any]]:
        return None, required(self._hooks).state()

    async def directed(self, method: str, *args: Any) -> Any:
        return await invoke(self._directed, method, args)

    async def run_in_thread(self, function: Callable[..., Any], *args: Any) -> Any:
        """The driver has files with bulk written and read here."""
        return await call(function, *args)

    async def next_logs(self) -> list[Logged]:
        return await self._logs.next()

    async def close(self) -> list[Logged]:
        """Return what is left to log."""
        await asyncio.sleep(0)  # the groups that the driver has cancelled end first
        await self._cleanup.aclose()
        return self._logs.take()

    def _build_environments(self, setup: WorkerSetup) -> Environments:
        config = setup.config
        with users_code("The environment"):
            environments = Environments.of(
                config, setup.user_modules.sources, self._place, stand_in=StandIn(self._directed)
            )
            replay_generation(config.data, environments.owners, evaluating=not config.algorithm.trains)
            for source, tasks in setup.checked_tasks.items():
                for task in tasks:
                    environments.owners[source].check(task)
        return environments


def _add_variables(variables: Mapping[str, str]) -> None:
    """A user's code finds the driver's variables, such as its keys, wherever the node has none of its own."""
    for name, value in variables.items():
        if not name.startswith(_OF_THE_MACHINE) and (name.startswith("RLX_") or name not in os.environ):
            os.environ[name] = value


def _for_the_driver(played: Graded | Failed) -> Graded | Failed:
    """Lighten the episode, and turn each error into text, since the driver may lack its class."""
    if isinstance(played, Failed):
        return replace(played, episode=played.episode and _lightened(played.episode))
    results = {
        name: ReportedError(cause_of(result)) if isinstance(result, Exception) else result
        for name, result in played.results.items()
    }
    return Graded(_lightened(played.episode), results)


def _lightened(episode: Episode) -> Episode:
    """Return the episode with its bulk marked and its messages compressed."""
    sequences = [
        each if each.routed_experts is None else replace(each, routed_experts=as_bulk(each.routed_experts))
        for each in episode.sequences
    ]
    sets = episode.kept_sets
    kept_sets = sets and KeptSets(as_bulk(sets.token_ids), sets.sizes)
    return replace(episode, sequences=sequences, kept_sets=kept_sets, messages=CompressedMessages(episode.messages))
