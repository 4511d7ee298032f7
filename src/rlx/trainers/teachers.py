"""The teachers of on-policy distillation, which score what the policy has sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlx.algorithms.distillation import kl_to_teacher
from rlx.config.algorithms import TeacherConfig
from rlx.policy.base import Policy
from rlx.policy.vocabulary import score_within_vocabulary
from rlx.records import Batch, Group, TrainingSample, required

_VALIDATION_TOP_K = 64  # a greedy answer is no sample, so its own tokens cannot estimate a KL


@dataclass(frozen=True)
class Teacher:
    """A teacher is a frozen model whose token ids mean what they mean to the student."""

    model: Policy
    vocabulary_size: int  # with any padding, which may differ from the student's


class Teachers:
    """These are the teachers of a run: one for all environments, or one for each."""

    def __init__(
        self, config: TeacherConfig, by_name: Mapping[str, Teacher], student_vocabulary_size: int, temperature: float
    ) -> None:
        self._config = config
        self._by_name = by_name
        self._student_vocabulary_size = student_vocabulary_size
        self._temperature = temperature
        self.reward_weight = config.reward_weight
        self.forward_kl_share = config.forward_share

    async def score(self, samples: Sequence[TrainingSample], envs: Sequence[str]) -> list[TrainingSample]:
        """Add the log-probabilities of each sample's teacher: of the sampled tokens, or of its `algorithm.top_k`."""
        return await self._score(samples, envs, self._config.top_k or 0)

    async def kl_from(self, student: Policy, groups: Sequence[Group]) -> float:
        """Return the mean KL(student, teacher) over the tokens of these episodes."""
        envs = [group.task.env for group in groups for _ in group.trajectories]
        samples = [TrainingSample(trajectory.sequences) for group in groups for trajectory in group.trajectories]
        samples = await self._score(samples, envs, _VALIDATION_TOP_K)
        kls = await student.score(Batch(samples, self._temperature, reduce_scores=kl_to_teacher))
        return float(np.concatenate(kls.values).mean())

    async def _score(self, samples: Sequence[TrainingSample], envs: Sequence[str], top_k: int) -> list[TrainingSample]:
        """A teacher's softmax is over the ids that the student has too, and gives 0 to those that it lacks itself."""
        student_size = self._student_vocabulary_size
        top_k = min(top_k, student_size, *(teacher.vocabulary_size for teacher in self._by_name.values()))
        teacher_names = [self._config.teachers.get(env) or self._config.teacher for env in envs]
        scored = list(samples)
        for name, teacher in self._by_name.items():
            indices = [index for index, teacher_name in enumerate(teacher_names) if teacher_name == name]
            batch = Batch(
                [samples[index].tokens_only() for index in indices],
                self._temperature,
                top_k=top_k,
                vocabulary_size=student_size if teacher.vocabulary_size > student_size else None,
            )
            scores = await score_within_vocabulary(teacher.model, batch, teacher.vocabulary_size)
            for row, index in enumerate(indices):
                sample = samples[index]
                if top_k:
                    top_k_ids, logprobs = required(scores.top_k_ids)[row], required(scores.top_k_logprobs)[row]
                    scored[index] = replace(sample, top_k_ids=top_k_ids, teacher_logprobs=logprobs)
                else:
                    sampled = np.concatenate([sequence.token_ids[sequence.loss_mask] for sequence in sample.sequences])
                    is_known = sampled < teacher.vocabulary_size
                    scored[index] = replace(sample, teacher_logprobs=np.where(is_known, scores.values[row], -np.inf))
        return scored
