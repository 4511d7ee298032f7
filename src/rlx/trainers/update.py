"""The optimizer steps for one batch. No pass is run whose result is known, or whose gradient is zero."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

from rlx.algorithms.advantages import whiten
from rlx.algorithms.kl import kl_estimate
from rlx.algorithms.losses import PolicyLoss, denominator
from rlx.algorithms.schedules import lr_factor
from rlx.config.algorithms import GrpoConfig
from rlx.config.schema import Config
from rlx.generation.base import Sampler
from rlx.policy.base import Policy
from rlx.records import Batch, Floats, Metrics, Scores, TrainingSample
from rlx.trainers.credit import Credit
from rlx.trainers.mismatch import Probe, Tolerance, mean_gap

_GAP_SAMPLES = 2  # scored if none of the current weights is trained on, so that the sampler gap is still known


G = TypeVar("G", bound=GrpoConfig)


def lr_share(config: Config, update: int, per_step: int) -> float:
    """Of the peak rate, for the run's optimizer step of this number."""
    optim, total = config.optim, config.run.steps * per_step
    return lr_factor(update, total, optim.warmup_steps * per_step, optim.schedule, optim.min_lr_ratio)


class Update(Generic[G]):
    """`step` counts the steps before this one, and so is the version of the weights that it starts from."""

    def __init__(
        self, config: Config, policy: Policy, reference: Policy | None, credits: Sequence[Credit], step: int
    ) -> None:
        self._config, self._algorithm, self._step = config, cast(G, config.algorithm), step
        self._policy, self._reference = policy, reference
        self._credits = [credit for credit in credits if credit.trajectory.generated_tokens]
        self._samples = list(map(self._sample, self._credits))
        self._counted = [index for index, credit in enumerate(self._credits) if credit.counted]
        self._old: dict[int, Floats] = {}  # by sample, its log-probabilities under the starting weights
        # A token's log-probability also depends on the cache of those before it, so all must be of these weights.
        self._fresh = [i for i, credit in enumerate(self._credits) if (credit.trajectory.versions == step).all()]
        self._probe: Probe | None = None
        self._measured = False
        self._gap: float | None = None
        self._sums = Counter[str]()
        self._tokens_computed = 0

    async def run(self, sampler: Sampler | None = None, tolerance: Tolerance | None = None) -> Metrics:
        """`sampler` has the starting weights, and is asked only if no sample came from those."""
        self._tolerance = tolerance
        if sampler and self._samples and not self._fresh:
            like = next(sequence for sequence in self._samples[0].sequences if sequence.loss_mask.any())
            self._probe = Probe(sampler, like, self._config.generation.temperature, seed=self._step)
        try:
            return await self._run()
        finally:
            if self._probe:
                await self._probe.close()

    def _sample(self, credit: Credit) -> TrainingSample:
        trajectory = credit.trajectory
        return TrainingSample(
            trajectory.sequences, np.full_like(trajectory.logprobs, credit.advantage), trajectory.logprobs
        )

    async def _run(self) -> Metrics:
        algorithm = self._algorithm
        await self._finish_advantages()
        minibatches = [part.tolist() for part in np.array_split(np.array(self._counted, int), algorithm.minibatches)]
        updates = minibatches * algorithm.passes
        # The first pass to reach the optimizer runs on the starting weights, and so yields its own old values.
        later = [self._with_gradient(indices) for indices in minibatches]
        await self._score_old(index for indices in [*filter(None, later)][1:] for index in indices)
        if set(self._old).union(*later).isdisjoint(self._fresh):
            await self._score_old(self._fresh[:_GAP_SAMPLES])

        shares = [lr_share(self._config, self._step * len(updates) + n, len(updates)) for n in range(len(updates))]
        norms = [await self._optimize(indices, share) for indices, share in zip(updates, shares, strict=True)]
        await self._measure_gap()
        return self._metrics(self._config.optim.lr * shares[-1], fmean(norms))

    async def _finish_advantages(self) -> None:
        """The parts of an advantage that vary by token or depend on the whole batch."""
        plain = [self._samples[index].advantages for index in self._counted]
        advantages = await self._by_token(plain, await self._kl_penalties())
        if self._algorithm.advantage_normalization == "batch":
            advantages = whiten(advantages)
        if advantages is not plain:
            self._amend(advantages=advantages)
            for index, row in zip(self._counted, advantages, strict=True):
                self._credits[index].advantage = float(row.mean())

    async def _by_token(self, advantages: list[Floats], penalties: list[Floats] | None) -> list[Floats]:
        return [row - own for row, own in zip(advantages, penalties, strict=True)] if penalties else advantages

    async def _kl_penalties(self) -> list[Floats] | None:
        """Scores the reference. Returns what its KL takes from each token's reward, if it goes there."""
        algorithm, counted = self._algorithm, self._counted
        if not self._reference:
            return None
        references = (await self._reference.score(self._batch(counted))).values
        self._amend(reference_logprobs=references)
        if not algorithm.kl_in_reward:
            return None
        await self._score_old(counted)
        kls = [
            kl_estimate(torch.from_numpy(self._old[index]), torch.from_numpy(own), algorithm.kl_estimator).numpy()
            for index, own in zip(counted, references, strict=True)
        ]
        self._sums["kl"] = algorithm.passes * sum(kl.sum().item() for kl in kls)
        return [algorithm.kl_coef * kl for kl in kls]

    def _amend(self, **columns: Sequence[Any]) -> None:
        """Set these fields of the counted samples."""
        for place, index in enumerate(self._counted):
            self._samples[index] = replace(self._samples[index], **{name: own[place] for name, own in columns.items()})

    def _with_gradient(self, indices: Sequence[int]) -> list[int]:
        kl_in_loss = self._reference and not self._algorithm.kl_in_reward
        return [index for index in indices if kl_in_loss or self._samples[index].advantages.any()]

    async def _score_old(self, indices: Iterable[int]) -> None:
        if missing := [index for index in indices if index not in self._old]:
            scores = await self._policy.score(self._batch(missing))
            self._old.update(zip(missing, scores.values, strict=True))
            self._tokens_computed += scores.tokens_computed

    async def _optimize(self, indices: Sequence[int], lr_share: float) -> float:
        """One optimizer step, and its gradient norm. With nothing to train, momentum and weight decay rest too."""
        if not (active := self._with_gradient(indices)):
            return 0.0
        scores = await self._accumulate(active, self._loss(indices))
        self._old = dict(zip(active, scores.values, strict=True)) | self._old
        self._tokens_computed += scores.tokens_computed
        self._sums.update(scores.sums)
        await self._measure_gap()
        return await self._policy.step(self._config.optim.lr * lr_share)

    async def _accumulate(self, indices: Sequence[int], loss: PolicyLoss) -> Scores:
        return await self._policy.accumulate(self._batch(indices), loss)

    async def _measure_gap(self) -> None:
        """Once, before the weights change."""
        if self._measured:
            return
        self._measured = True
        temperature = self._config.generation.temperature
        if self._probe:
            samples = await self._probe.samples()
            scores = (await self._policy.score(Batch(samples, temperature))).values
        else:
            scored = [index for index in self._fresh if index in self._old]
            samples, scores = [self._samples[index] for index in scored], [self._old[index] for index in scored]
        if samples:
            self._gap = mean_gap(samples, scores)
            if self._tolerance:
                await self._tolerance.enforce(self._policy, samples, scores, temperature)

    def _batch(self, indices: Sequence[int]) -> Batch:
        samples = [replace(self._samples[index], old_logprobs=self._old.get(index)) for index in indices]
        return Batch(samples, self._config.generation.temperature)

    def _loss(self, indices: Sequence[int]) -> PolicyLoss:
        algorithm, samples = self._algorithm, [self._samples[index] for index in indices]
        return PolicyLoss(
            denominator(samples, algorithm.loss_normalization, self._config.generation.max_new_tokens),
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

    def _metrics(self, lr: float, grad_norm: float) -> Metrics:
        algorithm, sums = self._algorithm, self._sums
        trained = sum(len(self._samples[index].advantages) for index in self._counted)
        visits = max(trained, 1) * algorithm.passes
        metrics = {
            "train/loss": sums["loss"] / (algorithm.minibatches * algorithm.passes),
            "train/grad_norm": grad_norm,
            "train/lr": lr,
            "train/clip_fraction": sums["clipped"] / visits,
            "tokens/trained": trained,
            "tokens/computed": self._tokens_computed,
        }
        if self._reference:
            metrics["train/kl"] = sums["kl"] / visits
        if algorithm.correction != "none":
            metrics["train/importance_out_of_bounds"] = sums["out_of_bounds"] / visits
        if self._gap is not None:
            metrics["train/logprob_error"] = self._gap
        return metrics
