"""`algorithm=distill`: the RL step, with a teacher's probabilities in the place of a reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlx.algorithms.distillation import DistillLoss, top_k_kl
from rlx.algorithms.losses import PolicyLoss, join
from rlx.artifacts.saving import Weights
from rlx.config.algorithms import DistillConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.policy.base import Policy
from rlx.policy.vocabulary import score_narrowed, vocabulary_size
from rlx.records import Batch, Group, Metrics, Scores, TrainingSample
from rlx.trainers.credit import Credit
from rlx.trainers.rl import RLTrainer
from rlx.trainers.update import Update

_VALIDATION_TOP_K = 64  # a greedy answer is no sample, so its own tokens cannot estimate a KL


@dataclass(frozen=True)
class Teachers:
    config: DistillConfig
    policies: Mapping[str, Policy]  # by the model's name
    sizes: Mapping[str, int]  # of their vocabularies, with any padding
    student_size: int

    async def advise(self, batch: Batch, envs: Sequence[str]) -> list[TrainingSample]:
        """The samples with what their environments' teachers say: of the sampled tokens, or of `batch.top_k`.

        A teacher's probabilities are over the ids that the student has too, and are 0 for those that it lacks itself.
        """
        batch = replace(batch, top_k=min(batch.top_k, self.student_size, *self.sizes.values()))
        samples, names = list(batch.samples), [self.config.teachers.get(env) or self.config.teacher for env in envs]
        for name, policy in self.policies.items():
            indices = [index for index, own in enumerate(names) if own == name]
            size = self.sizes[name]
            limit = self.student_size if size > self.student_size else None
            asked = replace(batch, samples=[samples[index] for index in indices], vocabulary_size=limit)
            scores = await score_narrowed(policy, asked, size)
            for position, index in enumerate(indices):
                sample, row = samples[index], scores.values[position]
                if scores.top_k_ids is not None:
                    samples[index] = replace(sample, candidates=scores.top_k_ids[position], teacher_logprobs=row)
                else:
                    sampled = np.concatenate([sequence.token_ids[sequence.loss_mask] for sequence in sample.sequences])
                    samples[index] = replace(sample, teacher_logprobs=np.where(sampled < size, row, -np.inf))
        return samples


class DistillTrainer(RLTrainer[DistillConfig]):
    async def _start_helpers(self) -> dict[str, Weights]:
        models = {name: self._config.model.auxiliary(name) for name in self._algorithm.teacher_names}
        sizes = {name: vocabulary_size("algorithm.teacher", model, self._tokenizer) for name, model in models.items()}
        for name, model in models.items():
            if (limit := pretrained.context_length(model, pretrained.load_config(model))) < self._tokenizer.max_seq_len:
                raise UserError(f"The teacher {name} reads {limit} tokens at most. Set model.max_seq_len={limit}.")
        policies = {name: await self._cluster.start_policy(model, frozen=True) for name, model in models.items()}
        self._teachers = Teachers(self._algorithm, policies, sizes, self._tokenizer.vocabulary_size)
        return {}

    def _update(self, credits: list[Credit], step: int) -> "DistillUpdate":
        return DistillUpdate(self._teachers, self._config, self._policy, self._reference, credits, step)

    async def _validation_metrics(self, groups: list[Group]) -> Metrics:
        played = [(group.task.env, own) for group in groups for own in group.trajectories]
        batch = Batch(
            [TrainingSample(own.sequences, own.logprobs, own.logprobs) for _, own in played],
            self._config.generation.temperature,
        )
        envs = [env for env, _ in played]
        async with self._cluster.scoring_between_steps():
            samples = await self._teachers.advise(replace(batch, top_k=_VALIDATION_TOP_K), envs)
            student = (await self._policy.score(replace(batch, samples=samples))).values
        cpu, teacher = torch.device("cpu"), [sample.teacher_logprobs for sample in samples]
        kl = top_k_kl(join(student, cpu)[:, 1:], join(teacher, cpu), forward_share=0.0)
        return await super()._validation_metrics(groups) | {"val/teacher_kl": float(kl.mean())}


class DistillUpdate(Update[DistillConfig]):
    def __init__(self, teachers: Teachers, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._teachers = teachers

    async def _finish_advantages(self) -> None:
        await super()._finish_advantages()
        self._amend(advantages=[self._algorithm.reward_weight * self._samples[i].advantages for i in self._counted])
        for credit in self._credits:
            credit.advantage *= self._algorithm.reward_weight
        batch = replace(self._batch(self._counted), top_k=self._algorithm.top_k or 0)
        advised = await self._teachers.advise(batch, [self._credits[index].group.task.env for index in self._counted])
        self._advised = dict(zip(self._counted, advised, strict=True))

    def _with_gradient(self, indices: Sequence[int]) -> list[int]:
        return list(indices)

    async def _accumulate(self, indices: Sequence[int], loss: PolicyLoss) -> Scores:
        samples = [replace(self._advised[index], old_logprobs=self._old.get(index)) for index in indices]
        batch = Batch(samples, self._config.generation.temperature)
        scores = await self._policy.accumulate(batch, DistillLoss(loss, self._algorithm.forward_share))
        return replace(scores, values=[row[:, 0].copy() for row in scores.values]) if self._algorithm.top_k else scores

    def _metrics(self, lr: float, grad_norm: float) -> Metrics:
        metrics = super()._metrics(lr, grad_norm)
        visits = max(metrics["tokens/trained"], 1) * self._algorithm.passes
        return metrics | {"train/teacher_kl": self._sums["teacher_kl"] / visits}
