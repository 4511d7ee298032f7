"""The losses on written answers. A pair is one sample, which holds the chosen answer and then the rejected one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rlx.algorithms.losses import Terms, concatenated
from rlx.records import TrainingSample, required


@dataclass(frozen=True)
class SftLoss:
    """This is the mean negative log-probability of the trained tokens."""

    tokens: int  # of the whole optimizer step, like the counts below

    splittable = True

    def __call__(self, scores: Sequence[Tensor], samples: Sequence[TrainingSample]) -> Terms:
        loss = -torch.cat(list(scores)).sum() / self.tokens
        return loss, {"loss": loss.detach()}


@dataclass(frozen=True)
class DpoLoss:
    """This is the loss of direct preference optimization, with an optional SFT term on the chosen answers."""

    pairs: int
    chosen_tokens: int
    beta: float
    length_normalize: bool = False
    sft_weight: float = 0.0

    def __call__(self, scores: Sequence[Tensor], samples: Sequence[TrainingSample]) -> Terms:
        margins, likelihoods = [], []
        for logprobs, sample in zip(scores, samples, strict=True):
            log_ratios = logprobs - concatenated([sample.reference_logprobs], logprobs.device)
            chosen = required(sample.chosen_tokens)
            reduce = torch.mean if self.length_normalize else torch.sum
            margins.append(self.beta * (reduce(log_ratios[:chosen]) - reduce(log_ratios[chosen:])))
            likelihoods.append(logprobs[:chosen].sum())
        loss, sums = bradley_terry(torch.stack(margins), self.pairs)
        loss = loss - self.sft_weight * torch.stack(likelihoods).sum() / self.chosen_tokens
        return loss, sums | {"loss": loss.detach()}


@dataclass(frozen=True)
class RewardLoss:
    """This is the Bradley-Terry loss of a reward model."""

    pairs: int

    def __call__(self, scores: Sequence[Tensor], samples: Sequence[TrainingSample]) -> Terms:
        """Each sample has two scores."""
        return bradley_terry(torch.stack([row[0] - row[1] for row in scores]), self.pairs)


def bradley_terry(margins: Tensor, pairs: int) -> Terms:
    loss = -logsigmoid(margins).sum() / pairs
    margins = margins.detach()
    right = (margins.sign() + 1) / 2  # a tie is a coin's toss, as all are before training
    return loss, {"loss": loss.detach(), "accuracy": right.sum() / pairs, "margin": margins.sum() / pairs}
