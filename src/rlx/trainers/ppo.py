"""`algorithm=ppo`: the RL step, with advantages from a critic that learns beside the policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlx.algorithms.advantages import gae
from rlx.algorithms.losses import ValueLoss
from rlx.artifacts.saving import Weights
from rlx.config.algorithms import PpoConfig
from rlx.policy.base import Policy
from rlx.policy.vocabulary import Narrowed, score_narrowed, vocabulary_size
from rlx.records import Floats, Metrics
from rlx.trainers.credit import Credit
from rlx.trainers.rl import RLTrainer
from rlx.trainers.update import Update


class PpoTrainer(RLTrainer[PpoConfig]):
    async def _start_helpers(self) -> dict[str, Weights]:
        model, self._critic_size = self._config.model, self._tokenizer.vocabulary_size
        if name := self._algorithm.critic:
            model = model.auxiliary(name)
            self._critic_size = vocabulary_size("algorithm.critic", model, self._tokenizer)
        self._critic = await self._cluster.start_policy(model, scalar=True)
        return {"critic": self._critic}

    def _update(self, credits: list[Credit], step: int) -> "PpoUpdate":
        return PpoUpdate(self._critic, self._critic_size, self._config, self._policy, self._reference, credits, step)


class PpoUpdate(Update[PpoConfig]):
    def __init__(self, critic: Policy, critic_size: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._critic, self._critic_size, self._explained = critic, critic_size, 0.0

    async def _by_token(self, advantages: list[Floats], penalties: list[Floats] | None) -> list[Floats]:
        """What the group's baseline left of an episode's reward comes with its last token."""
        if not advantages:
            return advantages
        rewards = [-row for row in penalties] if penalties else [np.zeros_like(row) for row in advantages]
        for row, own in zip(rewards, advantages, strict=True):
            row[-1] += own[-1]
        algorithm = self._algorithm
        values = (await score_narrowed(self._critic, self._batch(self._counted), self._critic_size)).values
        estimates = [gae(*pair, algorithm.gamma, algorithm.gae_lambda) for pair in zip(rewards, values, strict=True)]
        advantages, returns = [own for own, _ in estimates], [own for _, own in estimates]
        self._amend(returns=returns, old_values=values)
        if spread := float(np.concatenate(returns).var()):
            self._explained = 1 - float(np.concatenate(advantages).var()) / spread
        return advantages

    def _with_gradient(self, indices: Sequence[int]) -> list[int]:
        return [] if self._step < self._algorithm.critic_warmup_steps else super()._with_gradient(indices)

    async def _optimize(self, indices: Sequence[int], lr_share: float) -> float:
        if indices:
            batch = self._batch(indices)
            samples = [Narrowed.of(sample, self._critic_size).sample for sample in batch.samples]
            loss = ValueLoss(sum(len(sample.advantages) for sample in samples), self._algorithm.value_clip)
            self._sums.update((await self._critic.accumulate(replace(batch, samples=samples), loss)).sums)
            self._sums.update({"value_grad_norm": await self._critic.step(self._algorithm.critic_lr * lr_share)})
        return await super()._optimize(indices, lr_share)

    def _metrics(self, lr: float, grad_norm: float) -> Metrics:
        updates = self._algorithm.minibatches * self._algorithm.passes
        own = {f"train/{name}": self._sums[name] / updates for name in ("value_loss", "value_grad_norm")}
        return super()._metrics(lr, grad_norm) | own | {"train/explained_variance": self._explained}
