"""A step of every RL algorithm. Synchronous training is its case of staleness 0."""

from contextlib import AsyncExitStack
from functools import partial
from statistics import fmean
from typing import TypeVar

from rlx.artifacts.checkpoints import POLICY
from rlx.artifacts.rollout_buffer import read_rollout_buffer
from rlx.artifacts.rollouts import describe
from rlx.artifacts.run import Run
from rlx.artifacts.saving import Weights
from rlx.config.algorithms import GrpoConfig
from rlx.data.mixture import Tasks
from rlx.data.order import Order
from rlx.policy.client import PolicyClient
from rlx.records import Group, Metrics
from rlx.rollout.collector import RolloutCollector
from rlx.rollout.metrics import training_metrics, validation_metrics
from rlx.rollout.validation import validate
from rlx.trainers.credit import Credit, assign_credit, worth_training
from rlx.trainers.mismatch import Tolerance
from rlx.trainers.playing import PlayingTrainer
from rlx.trainers.update import Update

G = TypeVar("G", bound=GrpoConfig)


class RLTrainer(PlayingTrainer[G]):
    async def _step(self, session: Run) -> None:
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
        weights, limit = self._experiment.reward_manager.weights, self._config.generation.max_new_tokens
        credits = assign_credit(self._algorithm, groups, limit, weights)
        await self._cluster.clear_for_training()
        tolerance = self._tolerance if step < self._enforced_until else None
        metrics = await self._update(credits, step).run(self._engines, tolerance)
        self._save_rollouts(credits, step + 1)
        self._enter_in_ledger(groups, step + 1)
        shaped = {"train/shaped_reward": fmean(credit.shaped_reward for credit in credits)}
        return training_metrics(groups, step) | shaped | metrics

    def _update(self, credits: list[Credit], step: int) -> Update[G]:
        return Update(self._config, self._policy, self._reference, credits, step)

    async def _start(self, session: Run, started: AsyncExitStack) -> None:
        await super()._start(session, started)
        config, data, folder = self._config, self._experiment.data, self._folder
        self._tolerance = Tolerance.of(config, self._cluster.device == "cuda", self._tokenizer.has_experts)
        self._enforced_until = session.step + 2  # before and after the first update; later, a gap only warns
        await self._cluster.sync_weights(session.step)

        assert data.train is not None
        order = Order(data.train, config.run.seed, config.data.shuffle)
        keep = partial(worth_training, self._algorithm, self._experiment.reward_manager.weights)
        self._collector = RolloutCollector(config, order, self._episodes, self._sampling, keep)
        started.push_async_callback(self._collector.close)
        if session.step:
            rollout_buffer = read_rollout_buffer(
                folder.checkpoints.rollout_buffer(session.step), folder.manifest["identity"], order.at
            )
            self._collector.restore(session.state.data, rollout_buffer)
        session.rollout_buffer = self._collector.rollout_buffer
        if data.validation:
            self._validate = partial(self._watch, partial(self._validation, data.validation))

    async def _start_policies(self, session: Run) -> PolicyClient:
        trained = await self._start_helpers()
        self._policy = await self._cluster.start_policy()
        self._reference = await self._cluster.start_policy(frozen=True) if self._algorithm.kl_coef else None
        await session.restore({POLICY: self._policy, **trained})
        return self._policy

    async def _start_helpers(self) -> dict[str, Weights]:
        """The further models that an algorithm has. Returns those that it trains, by their names in a checkpoint."""
        return {}

    async def _validation(self, tasks: Tasks, step: int) -> Metrics:
        groups = await validate(self._config, tasks, self._episodes, self._sampling, self._folder.rollouts, step)
        return await self._validation_metrics(groups)

    async def _validation_metrics(self, groups: list[Group]) -> Metrics:
        return validation_metrics(groups, self._config.validation.samples_per_prompt)

    def _save_rollouts(self, credits: list[Credit], step: int) -> None:
        line = partial(describe, with_tokens=self._config.run.save_tokens)
        self._folder.rollouts.write(
            step, (line(c.group, c.trajectory, shaped_reward=c.shaped_reward, advantage=c.advantage) for c in credits)
        )
