"""The loop of `algorithm=sft`, `dpo` and `rm`, which train on written answers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from rlx.algorithms.schedules import lr_factor
from rlx.algorithms.supervised import DpoLoss, RewardLoss, SftLoss
from rlx.artifacts.run import Run
from rlx.config.algorithms import DpoConfig, RmConfig
from rlx.config.schema import Config
from rlx.data.batches import SupervisedBatch, SupervisedBatches, SupervisedValidationSet
from rlx.policy.base import Loss, Policy
from rlx.records import Batch, Metrics, StepResult, TrainingSample, required


async def train(batches: SupervisedBatches, learner: "SupervisedLearner", run: Run) -> None:
    await run.end_step()  # validates step 0, or a resumed step that was not recorded
    while not run.finished:
        batch = await run.interruptible(batches.next_batch())
        with run.timing("train"):
            result = await learner.update(batch, run.step)
        run.commit(batch.tasks, result, batches.state())
        await run.end_step()


class SupervisedLearner:
    """This takes one optimizer step on each batch of demonstrations or preference pairs. Only DPO has a reference."""

    def __init__(self, config: Config, policy: Policy, reference: Policy | None = None) -> None:
        self._config = config
        self._policy = policy
        self._reference = reference
        self._validation_samples: list[TrainingSample] | None = None  # kept, since the reference never changes

    async def update(self, batch: SupervisedBatch, step: int) -> StepResult:
        optim = self._config.optim
        lr = optim.lr * lr_factor(step, self._config.run.steps, optim.warmup_steps, optim.schedule, optim.min_lr_ratio)
        samples = await self._with_reference_logprobs(batch.samples)
        scores = await self._policy.accumulate(Batch(samples, seed=step + 1), self._loss(samples))
        grad_norm = await self._policy.step(lr)
        metrics = {f"train/{name}": value for name, value in scores.sums.items()} | {
            "train/grad_norm": grad_norm,
            "train/lr": lr,
            "train/epoch": batch.tasks[-1].epoch,
            "train/too_long_prompts": len(batch.tasks) - len(samples),
            "tokens/trained": sum(sample.trained_tokens for sample in samples),
            "tokens/computed": scores.tokens_computed,
        }
        return StepResult(metrics | (scores.router_stats.metrics() if scores.router_stats else {}))

    async def validate(self, validation_set: SupervisedValidationSet, step: int) -> Metrics:
        """Return the figures of the loss on all validation rows, and on each source and benchmark among them."""
        tokenized = await validation_set.tokenized()
        batch_size = self._config.algorithm.prompts_per_step
        if self._validation_samples is None:
            with_reference: list[TrainingSample] = []
            for start in range(0, len(tokenized.samples), batch_size):
                with_reference += await self._with_reference_logprobs(tokenized.samples[start : start + batch_size])
            self._validation_samples = with_reference
        samples = self._validation_samples

        scores: list[torch.Tensor] = []
        for start in range(0, len(samples), batch_size):
            scored = await self._policy.score(Batch(samples[start : start + batch_size]))
            scores += [torch.tensor(values) for values in scored.values]

        metrics = Counter[str]()
        for prefix, subset in tokenized.subsets.items():
            loss = self._loss([samples[index] for index in subset])
            for start in range(0, len(subset), batch_size):
                indices = subset[start : start + batch_size]
                _, figures = loss([scores[index] for index in indices], [samples[index] for index in indices])
                metrics.update({f"{prefix}/{name}": float(value) for name, value in figures.items()})
        return dict(metrics) | {"val/too_long_prompts": tokenized.too_long}

    async def _with_reference_logprobs(self, samples: list[TrainingSample]) -> list[TrainingSample]:
        if not self._reference:
            return samples
        scores = await self._reference.score(Batch(samples))
        return [
            replace(sample, reference_logprobs=logprobs)
            for sample, logprobs in zip(samples, scores.values, strict=True)
        ]

    def _loss(self, samples: Sequence[TrainingSample]) -> Loss:
        """Return the loss whose denominators are those of all these samples."""
        algorithm = self._config.algorithm
        if isinstance(algorithm, DpoConfig):
            chosen_tokens = sum(required(sample.chosen_tokens) for sample in samples)
            return DpoLoss(
                len(samples), chosen_tokens, algorithm.beta, algorithm.length_normalize, algorithm.sft_weight
            )
        if isinstance(algorithm, RmConfig):
            return RewardLoss(len(samples))
        return SftLoss(sum(sample.trained_tokens for sample in samples))
