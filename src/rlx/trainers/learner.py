"""The update of an RL step: from rewarded episodes to advantages, and from those to optimizer steps."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import cast

import numpy as np

from rlx.algorithms.distillation import DistillLoss, of_sampled_tokens
from rlx.algorithms.episodes import ComponentWeights, episode_advantages
from rlx.algorithms.losses import PolicyLoss, denominator, plugin_figures
from rlx.algorithms.sampler_gap import sampler_gap
from rlx.algorithms.samples import (
    clamp_advantages,
    kl_to_reference,
    scale_advantages,
    subtract_penalties,
    training_sample,
    whiten_advantages,
    with_old_logprobs,
)
from rlx.algorithms.schedules import lr_factor
from rlx.algorithms.turns import request_order
from rlx.config.algorithms import GrpoConfig
from rlx.config.plugins import Plugin
from rlx.config.schema import Config
from rlx.policy.base import Policy
from rlx.records import Batch, Floats, Group, Metrics, ScoredEpisode, StepResult, TrainingSample, required
from rlx.rollout.metrics import training_metrics
from rlx.routes import RouterStats
from rlx.trainers.critic import Critic, explained_variance
from rlx.trainers.mismatch import MismatchCheck, MismatchMeasurement
from rlx.trainers.plugin_advantage import PluginAdvantage
from rlx.trainers.plugin_loss import PluginLoss
from rlx.trainers.teachers import Teachers

log = logging.getLogger(__name__)

SelectTokens = Callable[[TrainingSample], TrainingSample]  # narrows a sample's loss mask


@dataclass
class UpdateStats:
    """These are the statistics that one update collects for its metrics."""

    sums: Counter[str] = field(default_factory=Counter)  # what the losses report, over all optimizer steps
    grad_norms: list[float] = field(default_factory=list)  # for each optimizer step; 0 if it had nothing to train
    tokens_computed: int = 0  # in the policy's forward passes, where a shared prefix counts once
    lr: float = 0.0  # of the last optimizer step
    routers: RouterStats | None = None  # of a mixture of experts, over all optimizer steps


@dataclass(frozen=True)
class Minibatch:
    """A minibatch is the part of a batch that one optimizer step trains on. It names its samples by their indices."""

    indices: list[int]
    loss: PolicyLoss | DistillLoss
    trainable: list[int]  # those that give the policy a gradient; one whose advantages are all 0 usually gives none


class Learner:
    """The learner updates the policy from a step's groups. A reference, teachers and a critic are optional parts.

    It runs no forward pass whose result is known, and no backward pass whose gradient is zero.
    """

    def __init__(
        self,
        config: Config,
        policy: Policy,
        *,
        component_weights_of: ComponentWeights,
        mismatch_check: MismatchCheck,
        advantage: Plugin | None = None,
        select_tokens: SelectTokens | None = None,
        reference: Policy | None = None,
        teachers: Teachers | None = None,
        critic: Critic | None = None,
        loss: Plugin | None = None,
    ) -> None:
        self._config = config
        self._algorithm = cast(GrpoConfig, config.algorithm)
        self._temperature = config.generation.temperature
        self._policy = policy
        self._component_weights_of = component_weights_of
        self._mismatch_check = mismatch_check
        self._advantage = advantage
        self._select_tokens = select_tokens
        self._reference = reference
        self._teachers = teachers
        self._critic = critic
        self._plugin_loss = PluginLoss(loss) if loss else None

    async def update(self, groups: Sequence[Group], step: int) -> StepResult:
        """Train on one batch. `step` counts the steps before it, and so is the version of the present weights."""
        algorithm, stats = self._algorithm, UpdateStats()
        metrics = training_metrics(groups, step)

        # An advantage is a shaped reward less its group's baseline, and over the group's standard deviation under
        # advantage_normalization=group. It goes to every token of its episode, or of its turn after chat.reward.
        plugin_advantage = PluginAdvantage(self._advantage) if self._advantage else None
        episodes = episode_advantages(
            algorithm, groups, self._config.generation.max_new_tokens, self._component_weights_of, plugin_advantage
        )
        if plugin_advantage:
            metrics |= plugin_advantage.metrics()
        metrics["train/shaped_reward"] = fmean(episode.shaped_reward for episode in episodes)
        sampled = [episode for episode in episodes if episode.trajectory.generated_tokens]
        all_samples = [training_sample(episode, step) for episode in sampled]
        if self._select_tokens:  # algorithm.train_fraction keeps only the least likely tokens
            all_samples = [self._select_tokens(sample) for sample in all_samples]
        # Under algorithm.mask_truncated, answers that hit the token limit are excluded.
        trained = [episode for episode in sampled if not episode.excluded]
        samples = [sample for sample, episode in zip(all_samples, sampled, strict=True) if not episode.excluded]

        before_dropping = None
        if algorithm.seq_logprob_error_threshold:  # episodes that the sampler scored too differently leave the loss
            before_dropping = await self._with_old_logprobs(samples, range(len(samples)), stats)
            trained, samples = self._drop_by_sampler_gap(trained, before_dropping, step)
            metrics["train/dropped_episodes"] = len(before_dropping) - len(samples)

        kl_penalties = None
        if self._reference:
            samples = await self._with_reference_logprobs(self._reference, samples)
            if algorithm.kl_in_reward:
                samples = await self._with_old_logprobs(samples, range(len(samples)), stats)
                kl_penalties = self._kl_penalties(samples, stats)

        if self._teachers and self._trains_policy(step):
            samples = await self._teachers.score(samples, [episode.group.task.env for episode in trained])

        if self._critic:
            samples = await self._critic.with_gae(samples, kl_penalties, [request_order(each) for each in trained])
            metrics["train/explained_variance"] = explained_variance(samples)
        elif kl_penalties:
            samples = subtract_penalties(samples, kl_penalties)

        if algorithm.advantage_normalization == "batch":
            samples = whiten_advantages(samples)

        if algorithm.clamps_advantages:
            samples, share = clamp_advantages(samples, algorithm.advantage_clip_low, algorithm.advantage_clip_high)
            metrics["train/advantage_clip_fraction"] = share

        if self._critic or kl_penalties or algorithm.advantage_normalization == "batch" or algorithm.clamps_advantages:
            for episode, sample in zip(trained, samples, strict=True):  # the saved rollouts show the tokens' mean
                episode.advantage = float(required(sample.advantages).mean())

        if self._teachers:  # the advantages from rewards are weighed against the teacher's signal
            samples = scale_advantages(samples, self._teachers.reward_weight)
            for episode in episodes:
                episode.advantage *= self._teachers.reward_weight

        # On the way, the engines' log-probabilities are compared with the trainer's, for train/logprob_error.
        async with self._mismatch_check.measurement(all_samples, step) as mismatch:
            if before_dropping:  # without the worst episodes, the measurement would hide a faulty engine
                await mismatch.measure_once(before_dropping)
            await self._optimize(samples, step, mismatch, stats)
        return StepResult(metrics | self._metrics(samples, step, mismatch, stats), episodes)

    def _drop_by_sampler_gap(
        self, episodes: list[ScoredEpisode], samples: list[TrainingSample], step: int
    ) -> tuple[list[ScoredEpisode], list[TrainingSample]]:
        """Note each episode's gap, and return those that are within the threshold, with their samples."""
        measure, threshold = self._algorithm.seq_logprob_error_measure, self._algorithm.seq_logprob_error_threshold
        for episode, sample in zip(episodes, samples, strict=True):
            episode.sampler_gap = sampler_gap(sample, measure)
            if episode.sampler_gap > required(threshold):
                episode.dropped, episode.advantage = True, 0.0
        kept = [index for index, episode in enumerate(episodes) if not episode.dropped]
        if episodes and not kept:
            log.warning(
                "Step %d trains nothing: every episode is above algorithm.seq_logprob_error_threshold=%g, and the "
                "smallest gap is %.4g. Raise the threshold, or check the engine.",
                *(step + 1, threshold, min(required(episode.sampler_gap) for episode in episodes)),
            )
        return [episodes[index] for index in kept], [samples[index] for index in kept]

    async def _optimize(
        self, samples: list[TrainingSample], step: int, mismatch: MismatchMeasurement, stats: UpdateStats
    ) -> None:
        """Take an optimizer step for each minibatch, in each of `algorithm.passes` PPO epochs."""
        minibatches = self._minibatches(samples, step)

        # Old log-probabilities are those of the weights before this update. The first minibatch that trains still has
        # those weights, so its own forward pass gives them, and its ratio is 1. The later ones are scored now.
        training_minibatches = [minibatch for minibatch in minibatches if minibatch.trainable]
        need_old_logprobs = [index for minibatch in training_minibatches[1:] for index in minibatch.trainable]
        samples = await self._with_old_logprobs(samples, need_old_logprobs, stats)

        for optimizer_step, minibatch in enumerate(minibatches * self._algorithm.passes):
            lr_scale = self._lr_scale(step, optimizer_step)
            stats.lr = self._config.optim.lr * lr_scale
            if self._critic and minibatch.indices:
                stats.sums.update(await self._critic.train([samples[index] for index in minibatch.indices], lr_scale))
            if not minibatch.trainable:  # without a step, momentum and weight decay leave the weights alone too
                stats.grad_norms.append(0.0)
                continue
            samples = await self._accumulate_gradient(samples, minibatch, stats)
            await mismatch.measure_once(samples)
            stats.grad_norms.append(await self._policy.step(stats.lr))
        await mismatch.measure_once(samples)  # if no minibatch trained

    def _minibatches(self, samples: Sequence[TrainingSample], step: int) -> list[Minibatch]:
        minibatches = []
        # The load on the experts is that of all samples, whatever their advantages.
        balances_load = self._config.policy.router_balance_coef or self._config.policy.router_bias_rate
        for part in np.array_split(np.arange(len(samples)), self._algorithm.minibatches):
            indices = part.tolist()
            loss = self._loss([samples[index] for index in indices])
            with_gradient = [index for index in indices if balances_load or loss.has_gradient(samples[index])]
            minibatches.append(Minibatch(indices, loss, trainable=with_gradient if self._trains_policy(step) else []))
        return minibatches

    async def _accumulate_gradient(
        self, samples: list[TrainingSample], minibatch: Minibatch, stats: UpdateStats
    ) -> list[TrainingSample]:
        """Run the forward and the backward pass, and fill in the old log-probabilities that the minibatch lacks."""
        trainable = [samples[index] for index in minibatch.trainable]
        batch = Batch(
            trainable, self._temperature, entropy=minibatch.loss.needs_entropy, reduce_scores=of_sampled_tokens
        )
        scores = await self._policy.accumulate(batch, minibatch.loss)
        stats.sums.update(scores.sums)
        stats.routers = RouterStats.total([stats.routers, scores.router_stats])
        stats.tokens_computed += scores.tokens_computed
        samples = list(samples)
        for row, index in enumerate(minibatch.trainable):
            if samples[index].old_logprobs is None:
                samples[index] = with_old_logprobs(samples[index], scores, row)
        return samples

    async def _with_reference_logprobs(self, reference: Policy, samples: list[TrainingSample]) -> list[TrainingSample]:
        scores = await reference.score(Batch([sample.tokens_only() for sample in samples], self._temperature))
        return [
            replace(sample, reference_logprobs=logprobs)
            for sample, logprobs in zip(samples, scores.values, strict=True)
        ]

    async def _with_old_logprobs(
        self, samples: list[TrainingSample], indices: Iterable[int], stats: UpdateStats
    ) -> list[TrainingSample]:
        """Score the samples at these indices with the starting weights, unless that is done."""
        missing = [index for index in indices if samples[index].old_logprobs is None]
        if not missing:
            return samples
        scores = await self._policy.score(Batch([samples[index].as_sampled() for index in missing], self._temperature))
        stats.tokens_computed += scores.tokens_computed
        samples = list(samples)
        for row, index in enumerate(missing):
            samples[index] = with_old_logprobs(samples[index], scores, row)
        return samples

    def _kl_penalties(self, samples: Sequence[TrainingSample], stats: UpdateStats) -> list[Floats]:
        """Return what the KL to the reference takes from each token's reward."""
        algorithm = self._algorithm
        kls = [kl_to_reference(sample, algorithm.kl_estimator) for sample in samples]
        # This KL is computed once, but train/kl divides by the number of passes.
        stats.sums.update({"kl": algorithm.passes * sum(kl.sum().item() for kl in kls)})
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
            correction=algorithm.effective_importance_correction,
            importance_bounds=algorithm.importance_bounds,
            entropy_coef=algorithm.entropy_coef,
            plugin=self._plugin_loss,
        )
        return DistillLoss(loss, self._teachers.forward_kl_share) if self._teachers else loss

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
        self, samples: Sequence[TrainingSample], step: int, mismatch: MismatchMeasurement, stats: UpdateStats
    ) -> Metrics:
        algorithm, sums = self._algorithm, stats.sums
        trained_tokens = sum(sample.trained_tokens for sample in samples)
        tokens_in_all_passes = max(trained_tokens, 1) * algorithm.passes
        metrics = {
            "train/loss": sums["loss"] / algorithm.optimizer_steps,
            "train/grad_norm": fmean(stats.grad_norms),
            "train/lr": stats.lr,
            "train/clip_fraction": sums["clipped"] / tokens_in_all_passes,
            "tokens/trained": trained_tokens,
            "tokens/computed": stats.tokens_computed + mismatch.tokens_computed,
        }
        if sizes := [sample.kept_sets.sizes for sample in samples if sample.kept_sets]:
            metrics["train/kept_set_size"] = float(np.concatenate(sizes).mean())
        if stats.routers:
            metrics |= stats.routers.metrics(algorithm.optimizer_steps)
        elif mismatch.router_stats:  # nothing was trained
            metrics |= mismatch.router_stats.replay_metrics()
        if self._plugin_loss:  # only the plug-in knows what it clips
            del metrics["train/clip_fraction"]
            metrics |= {f"train/loss/{name}": mean for name, mean in plugin_figures(sums).items()}
        if "entropy" in sums:
            metrics["train/policy_entropy"] = sums["entropy"] / tokens_in_all_passes
        if self._reference:
            metrics["train/kl"] = sums["kl"] / tokens_in_all_passes
        if algorithm.effective_importance_correction != "none":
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
