"""The loop of every RL algorithm. Synchronous training is its case of staleness 0."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from rlx.artifacts.backlog import read_backlog
from rlx.artifacts.rollouts import describe
from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.base import Cluster
from rlx.cluster.ranks import RankedPolicy
from rlx.config.algorithms import GrpoConfig
from rlx.data.order import Order
from rlx.envs.base import RunContext
from rlx.errors import RunError, users_code
from rlx.models.codec import Codec
from rlx.process import progress
from rlx.process.together import gather
from rlx.records import Group, Metrics, Sampling
from rlx.rollout.collector import Collector
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.episodes import Episodes
from rlx.trainers.credit import Credit, assign_credit, worth_training
from rlx.trainers.experiment import Experiment
from rlx.trainers.gap import Tolerance
from rlx.trainers.session import Session, Validate
from rlx.trainers.statistics import training_metrics
from rlx.trainers.update import Update
from rlx.trainers.validation import validate

T = TypeVar("T")


class RLTrainer:
    def __init__(self, algorithm: GrpoConfig, *, experiment: Experiment, folder: RunFolder, cluster: Cluster) -> None:
        self._algorithm, self._config, self._experiment = algorithm, experiment.config, experiment
        self._folder, self._cluster = folder, cluster

    async def train(self, session: Session) -> None:
        async with AsyncExitStack() as started:
            await session.interruptible(self._start(session, started))
            await session.conclude(self._validate)
            while session.step < self._config.run.steps:
                async with self._cluster.profiling(session.step + 1):
                    await self._step(session)
                    await session.conclude(self._validate)
            await session.finish(self._export)

    async def _step(self, session: Session) -> None:
        self._engines.take_idle_share()  # that of validation and saving is not the step's
        with session.timing("rollout"):
            groups = await session.interruptible(self._watch(self._collector.next_groups, session.step))
        with session.timing("train"):
            metrics = await self._learn(groups, session.step)
        session.advance(metrics, self._collector.state())
        with session.timing("sync"):
            async with session.saving_on_failure():
                await self._cluster.sync_weights(session.step)
        session.state.metrics["time/engine_idle_share"] = self._engines.take_idle_share()

    async def _learn(self, groups: list[Group], step: int) -> Metrics:
        credits = assign_credit(self._algorithm, groups, self._config.generation.max_new_tokens)
        await self._cluster.clear_for_training()
        update = Update(self._config, self._policy, self._reference, credits, step)
        metrics = await update.run(self._engines, self._tolerance if step < self._enforced_until else None)
        self._save_rollouts(groups, credits, step + 1)
        shaped = {"train/shaped_reward": fmean(credit.shaped_reward for credit in credits)}
        return training_metrics(groups, step) | shaped | metrics

    async def _start(self, session: Session, started: AsyncExitStack) -> None:
        """The cheapest first, so that a mistake shows early."""
        config, cluster, env = self._config, self._cluster, self._experiment.env
        started.push_async_callback(cluster.close)
        started.push_async_callback(session.close)
        await cluster.start(config, self._folder.path)
        endpoint = Endpoint(config.endpoint, config.model.name)
        started.push_async_callback(endpoint.close)
        started.push_async_callback(env.close)
        with users_code("The environment"):
            await env.start(RunContext(self._folder.path, endpoint.base_url, cluster.helpers()))
        self._codec = Codec(config.model, datetime.fromisoformat(self._folder.manifest["created"]))

        self._tolerance = Tolerance.of(config, cluster.device == "cuda", self._codec.has_experts)
        self._enforced_until = session.step + 2  # before and after the first update; later, a gap only warns

        starting = asyncio.create_task(self._start_policies(session))
        self._policy, self._engines = await gather(starting, cluster.start_engine(starting))
        await cluster.sync_weights(session.step)
        self._episodes = Episodes(env.play, self._engines, self._codec, endpoint, config.rollout)
        self._prepare_rollouts(session)
        started.push_async_callback(self._collector.close)

    async def _start_policies(self, session: Session) -> RankedPolicy:
        policy = await self._cluster.start_policy()
        self._reference = await self._cluster.start_policy(frozen=True) if self._algorithm.kl_coef else None
        await session.restore(policy)
        return policy

    def _prepare_rollouts(self, session: Session) -> None:
        config, data, folder, episodes = self._config, self._experiment.data, self._folder, self._episodes
        assert data.train is not None
        generation, stop_ids = config.generation, self._codec.eos_token_ids
        sampling = Sampling(
            generation.max_new_tokens, generation.temperature, stop=tuple(generation.stop), stop_token_ids=stop_ids
        )
        order = Order(data.train, config.run.seed, config.data.shuffle)
        self._collector = Collector(config, order, episodes, sampling, keep=partial(worth_training, self._algorithm))
        if session.step:
            backlog = read_backlog(folder.checkpoints.backlog(session.step), folder.manifest["identity"], order.at)
            self._collector.restore(session.state.data, backlog)
        session.backlog = self._collector.backlog
        self._validate: Validate | None = None
        if tasks := data.validation:
            validating = partial(validate, config, tasks, episodes, sampling, folder.rollouts)
            self._validate = partial(self._watch, validating)

    async def _watch(self, rollouts: Callable[[int], Awaitable[T]], step: int) -> T:
        """Episodes and other processes have limits of their own. This one ends the waits that those do not cover."""
        seconds = self._config.cluster.stall_timeout + self._config.rollout.timeout

        def report() -> RunError:
            return RunError(
                f"The run stalled: the trainer waited for rollouts, and nothing moved for {seconds:g} s "
                f"(cluster.stall_timeout + rollout.timeout). {self._episodes.waits()}"
            )

        return await progress.unless_stalled(rollouts(step), seconds, report)

    def _save_rollouts(self, groups: list[Group], credits: list[Credit], step: int) -> None:
        line = partial(describe, with_tokens=self._config.run.save_tokens)
        self._folder.rollouts.write(
            step, (line(c.group, c.trajectory, shaped_reward=c.shaped_reward, advantage=c.advantage) for c in credits)
        )
        self._folder.ledger.append(
            {"step": step, "epoch": group.epoch, "task_id": group.task.id, "outcome": group.outcome}
            | ({"origin": group.task.origin, "failures": group.failures} if group.failures else {})
            for group in groups
        )

    async def _export(self, folder: Path) -> None:
        await self._policy.export(folder)
        self._codec.tokenizer.save_pretrained(folder)
