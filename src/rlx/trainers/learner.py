"""The update of an RL step: from rewarded episodes to advantages, and from those to optimizer steps."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import cast

import numpy as np

from rlx.algorithms.distillation import DistillLoss
from rlx.algorithms.episodes import RewardWeights, episode_advantages
from rlx.algorithms.losses import PolicyLoss, denominator
from rlx.algorithms.samples import (
    kl_to_reference,
    scale_advantages,
    subtract_penalties,
    training_sample,
    whiten_advantages,
)
from rlx.algorithms.schedules import lr_factor
from rlx.config.algorithms import GrpoConfig
from rlx.config.schema import Config
from rlx.policy.base import Policy
from rlx.records import Batch, Floats, Group, Metrics, StepResult, TrainingSample, required
from rlx.rollout.metrics import training_metrics
from rlx.trainers.critic import Critic, explained_variance
from rlx.trainers.mismatch import MismatchCheck, MismatchMeasurement
from rlx.trainers.teachers import Teachers

SelectTokens = Callable[[TrainingSample], TrainingSample]  # narrows a sample's loss mask


@dataclass
class Totals:
    """These are the figures that one update adds up for its metrics."""

    sums: Counter[str] = field(default_factory=Counter)  # what the losses report, over all optimizer steps
    grad_norms: list[float] = field(default_factory=list)  # for each optimizer step; 0 if it had nothing to train
    tokens_computed: int = 0  # that the policy ran over, with a shared prefix counted once
    lr: float = 0.0  # of the last optimizer step


class Learner:
    """The learner updates the policy from a step's groups. A reference, teachers and a critic are optional parts.

    It runs no forward pass whose result is known, and no backward pass whose gradient is zero.
    """

    def __init__(
        self,
        config: Config,
        policy: Policy,
        *,
        reward_weights: RewardWeights,
        mismatch_check: MismatchCheck,
        select_tokens: SelectTokens | None = None,
        reference: Policy | None = None,
        teachers: Teachers | None = None,
        critic: Critic | None = None,
    ) -> None:
        self._config = config
        self._algorithm = cast(GrpoConfig, config.algorithm)
        self._temperature = config.generation.temperature
        self._policy = policy
        self._reward_weights = reward_weights
        self._mismatch_check = mismatch_check
        self._select_tokens = select_tokens
        self._reference = reference
        self._teachers = teachers
        self._critic = critic

    async def update(self, groups: Sequence[Group], step: int) -> StepResult:
        """Train on one batch. `step` counts the steps before it, and so is the version of the present weights."""
        algorithm, totals = self._algorithm, Totals()
        metrics = training_metrics(groups, step)

        episodes = episode_advantages(algorithm, groups, self._config.generation.max_new_tokens, self._reward_weights)
        metrics["train/shaped_reward"] = fmean(episode.shaped_reward for episode in episodes)
        sampled = [episode for episode in episodes if episode.trajectory.generated_tokens]
        all_samples = [training_sample(episode, step) for episode in sampled]
        if self._select_tokens:  # JustGRPO trains on a fraction of the tokens
            all_samples = [self._select_tokens(sample) for sample in all_samples]
        trained = [episode for episode in sampled if not episode.excluded]
        samples = [sample for sample, episode in zip(all_samples, sampled, strict=True) if not episode.excluded]

        kl_penalties = None
        if self._reference:
            samples = await self._with_reference_logprobs(self._reference, samples)
            if algorithm.kl_in_reward:
                samples = await self._with_old_logprobs(samples, range(len(samples)), totals)
                kl_penalties = self._kl_penalties(samples, totals)

        if self._teachers and self._trains_policy(step):
            samples = await self._teachers.score(samples, [episode.group.task.env for episode in trained])

        if self._critic:
            samples = await self._critic.with_gae(samples, kl_penalties)
            metrics["train/explained_variance"] = explained_variance(samples)
        elif kl_penalties:
            samples = subtract_penalties(samples, kl_penalties)

        if algorithm.advantage_normalization == "batch":
            samples = whiten_advantages(samples)

        if self._critic or kl_penalties or algorithm.advantage_normalization == "batch":
            for episode, sample in zip(trained, samples, strict=True):  # the saved rollouts show the tokens' mean
                episode.advantage = float(required(sample.advantages).mean())

        if self._teachers:
            samples = scale_advantages(samples, self._teachers.reward_weight)
            for episode in episodes:
                episode.advantage *= self._teachers.reward_weight

        async with self._mismatch_check.measurement(all_samples, step) as mismatch:
            await self._optimize(samples, step, mismatch, totals)
        return StepResult(metrics | self._metrics(samples, step, mismatch, totals), episodes)

    async def _optimize(
        self, samples: list[TrainingSample], step: int, mismatch: MismatchMeasurement, totals: Totals
    ) -> None:
        """Take an optimizer step for each minibatch, `algorithm.passes` times over."""
        algorithm = self._algorithm
        minibatches = [indices.tolist() for indices in np.array_split(np.arange(len(samples)), algorithm.minibatches)]
        losses = [self._loss([samples[index] for index in minibatch]) for minibatch in minibatches]
        with_gradient = [
            [index for index in minibatch if self._trains_policy(step) and loss.has_gradient(samples[index])]
            for minibatch, loss in zip(minibatches, losses, strict=True)
        ]

        # The first minibatch to train meets the starting weights, so its forward pass yields its old log-probabilities.
        minibatches_that_train = [indices for indices in with_gradient if indices]
        after_first_step = [index for indices in minibatches_that_train[1:] for index in indices]
        samples = await self._with_old_logprobs(samples, after_first_step, totals)

        for optimizer_step in range(algorithm.optimizer_steps):
            number = optimizer_step % algorithm.minibatches
            lr_scale = self._lr_scale(step, optimizer_step)
            totals.lr = self._config.optim.lr * lr_scale
            if self._critic and minibatches[number]:
                totals.sums.update(await self._critic.train([samples[i] for i in minibatches[number]], lr_scale))
            if not with_gradient[number]:  # momentum and weight decay rest too
                totals.grad_norms.append(0.0)
                continue
            samples = await self._accumulate(samples, with_gradient[number], losses[number], totals)
            await mismatch.measure_once(samples)
            totals.grad_norms.append(await self._policy.step(totals.lr))
        await mismatch.measure_once(samples)

    async def _accumulate(
        self, samples: list[TrainingSample], indices: list[int], loss: PolicyLoss | DistillLoss, totals: Totals
    ) -> list[TrainingSample]:
        """Add the gradient of the samples at these indices, and fill in the old log-probabilities that they lack."""
        scores = await self._policy.accumulate(Batch([samples[index] for index in indices], self._temperature), loss)
        totals.sums.update(scores.sums)
        totals.tokens_computed += scores.tokens_computed
        samples = list(samples)
        for index, logprobs in zip(indices, scores.values, strict=True):
            if samples[index].old_logprobs is None:
                # Where a teacher's top k are scored too, the sampled token is the first column.
                of_sampled = logprobs if samples[index].candidates is None else logprobs[:, 0].copy()
                samples[index] = replace(samples[index], old_logprobs=of_sampled)
        return samples

    async def _with_reference_logprobs(self, reference: Policy, samples: list[TrainingSample]) -> list[TrainingSample]:
        scores = await reference.score(Batch([sample.tokens_only() for sample in samples], self._temperature))
        return [
            replace(sample, reference_logprobs=logprobs)
            for sample, logprobs in zip(samples, scores.values, strict=True)
        ]

    async def _with_old_logprobs(
        self, samples: list[TrainingSample], indices: Iterable[int], totals: Totals
    ) -> list[TrainingSample]:
        """Score the samples at these indices with the starting weights, unless that is done."""
        missing = [index for index in indices if samples[index].old_logprobs is None]
        if not missing:
            return samples
        scores = await self._policy.score(Batch([samples[index].tokens_only() for index in missing], self._temperature))
        totals.tokens_computed += scores.tokens_computed
        samples = list(samples)
        for index, logprobs in zip(missing, scores.values, strict=True):
            samples[index] = replace(samples[index], old_logprobs=logprobs)
        return samples

    def _kl_penalties(self, samples: Sequence[TrainingSample], totals: Totals) -> list[Floats]:
        """Return what the KL to the reference takes from each token's reward."""
        algorithm = self._algorithm
        kls = [kl_to_reference(sample, algorithm.kl_estimator) for sample in samples]
        totals.sums.update({"kl": algorithm.passes * sum(kl.sum().item() for kl in kls)})  # as a loss would, each pass
        return [algorithm.kl_coef * kl for kl in kls]

    def _trains_policy(self, step: int) -> bool:
        return not self._critic or step >= self._critic.warmup_steps

    def _loss(self, minibatch: Sequence[TrainingSample]) -> PolicyLoss | DistillLoss:
        algorithm = self._algorithm
        loss = PolicyLoss(
            denominator(minibatch, algorithm.loss_normalization, self._config.generation.max_new_tokens),
            kind=algorithm.loss,
            normalization=algorithm.loss_normalization,
            clip_low=algorithm.clip_low,
            clip_high=algorithm.clip_high,
            dual_clip=algorithm.dual_clip,
            kl_coef=0.0 if algorithm.kl_in_reward else algorithm.kl_coef,
            kl_estimator=algorithm.kl_estimator,
            correction=algorithm.correction,
            importance_bounds=algorithm.importance_bounds,
        )
        return DistillLoss(loss, self._teachers.forward_share) if self._teachers else loss

    def _lr_scale(self, step: int, optimizer_step: int) -> float:
        """Return the learning rate of this optimizer step of a batch, as a fraction of the peak."""
        optim, per_step = self._config.optim, self._algorithm.optimizer_steps
        return lr_factor(
            update=step * per_step + optimizer_step,
            total=self._config.run.steps * per_step,
            warmup=optim.warmup_steps * per_step,
            schedule=optim.schedule,
            floor=optim.min_lr_ratio,
        )

    def _metrics(
        self, samples: Sequence[TrainingSample], step: int, mismatch: MismatchMeasurement, totals: Totals
    ) -> Metrics:
        algorithm, sums = self._algorithm, totals.sums
        trained_tokens = sum(sample.trained_tokens for sample in samples)
        tokens_in_all_passes = max(trained_tokens, 1) * algorithm.passes
        metrics = {
            "train/loss": sums["loss"] / algorithm.optimizer_steps,
            "train/grad_norm": fmean(totals.grad_norms),
            "train/lr": totals.lr,
            "train/clip_fraction": sums["clipped"] / tokens_in_all_passes,
            "tokens/trained": trained_tokens,
            "tokens/computed": totals.tokens_computed + mismatch.tokens_computed,
        }
        if self._reference:
            metrics["train/kl"] = sums["kl"] / tokens_in_all_passes
        if algorithm.correction != "none":
            metrics["train/importance_out_of_bounds"] = sums["out_of_bounds"] / tokens_in_all_passes
        if mismatch.logprob_error is not None:
            metrics["train/logprob_error"] = mismatch.logprob_error
        if self._teachers and self._trains_policy(step):
            metrics["train/teacher_kl"] = sums["teacher_kl"] / tokens_in_all_passes
        if self._critic:
            metrics["train/value_loss"] = sums["value_loss"] / algorithm.optimizer_steps
            metrics["train/value_grad_norm"] = sums["value_grad_norm"] / algorithm.optimizer_steps
        return metrics

    @property
    def has_teachers(self) -> bool:
        return self._teachers is not None

    async def kl_to_teachers(self, groups: Sequence[Group]) -> float:
        """Return the mean KL from the policy to its teachers over the tokens of these episodes, for validation."""
        return await required(self._teachers).kl_from(self._policy, groups)
