"""On-policy distillation: the student samples, and is pulled towards what a teacher would have said there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.losses import PolicyLoss, Terms, concatenated
from rlx.algorithms.samples import old_over_vocabulary
from rlx.bulk import fetched
from rlx.records import Floats, TrainingSample, required

_LEAST_REMAINDER = 1e-6  # float32 cannot tell a smaller remainder from none


def top_k_kl(student: Tensor, teacher: Tensor, forward_kl_share: float) -> Tensor:
    """Return the KL at each token, from the log-probabilities [tokens, k] of the teacher's top k.

    All other tokens count as one more outcome. Renormalising instead would leave the student's mass on them unseen.
    """

    def with_remainder(logprobs: Tensor) -> Tensor:
        return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REMAINDER).log()], 1)

    student, teacher = with_remainder(student), with_remainder(teacher)
    return ((teacher - student) * (forward_kl_share * teacher.exp() - (1 - forward_kl_share) * student.exp())).sum(1)


def of_sampled_tokens(scores: Floats, sample: TrainingSample) -> Floats:
    """Return the sampled tokens' log-probabilities, which come before those of the teacher's top k in each row."""
    return scores[:, 0].copy()


def kl_to_teacher(scores: Floats, sample: TrainingSample) -> Floats:
    """Return KL(student, teacher) at each token, from the student's scores, [tokens, 1 + k]."""
    teacher = torch.from_numpy(fetched(required(sample.teacher_logprobs)))
    return top_k_kl(torch.from_numpy(scores[:, 1:]), teacher, forward_kl_share=0.0).numpy()


@dataclass(frozen=True)
class DistillLoss:
    """This is the policy loss with the KL to a teacher, over the teacher's top k or from the sampled tokens."""

    policy: PolicyLoss
    forward_kl_share: float

    @property
    def splittable(self) -> bool:
        return self.policy.splittable

    @property
    def needs_entropy(self) -> bool:
        return self.policy.needs_entropy

    def has_gradient(self, sample: TrainingSample) -> bool:
        return True

    def __call__(self, scores: Sequence[Tensor], samples: Sequence[TrainingSample], **further: Tensor) -> Terms:
        """`further` holds the scores that only the policy loss reads, such as the entropy."""
        if samples[0].top_k_ids is None:
            return self._from_sampled_tokens(scores, samples, **further)
        loss, sums = self.policy([row[:, 0] for row in scores], samples, **further)
        teacher = concatenated([fetched(sample.teacher_logprobs) for sample in samples], loss.device)
        kl = top_k_kl(torch.cat(list(scores))[:, 1:], teacher, self.forward_kl_share)
        terms = [row.sum() for row in kl.split(list(map(len, scores)))]
        if self.policy.normalization == "sequence":
            terms = [
                term / (sample.episode_tokens or len(row))
                for term, row, sample in zip(terms, scores, samples, strict=True)
            ]
        loss = loss + torch.stack(terms).sum() / self.policy.denominator
        return loss, sums | {"loss": loss.detach(), "teacher_kl": kl.detach().sum()}

    def _from_sampled_tokens(
        self, scores: Sequence[Tensor], samples: Sequence[TrainingSample], **further: Tensor
    ) -> Terms:
        """A token's advantage is how much likelier the teacher finds it, which is minus an estimate of the KL.

        A token that the teacher lacks gets none. The student loses it all the same, as the others gain.
        """
        with_teacher_advantages, total = [], 0.0
        for row, sample in zip(scores, samples, strict=True):
            old = row.detach().cpu().numpy() if sample.old_logprobs is None else required(old_over_vocabulary(sample))
            teacher = fetched(required(sample.teacher_logprobs))
            teacher = np.where(np.isneginf(teacher), old, teacher)
            with_teacher_advantages.append(replace(sample, advantages=required(sample.advantages) + teacher - old))
            total += float((old - teacher).sum())
        loss, sums = self.policy(scores, with_teacher_advantages, **further)
        return loss, sums | {"teacher_kl": torch.tensor(total)}
