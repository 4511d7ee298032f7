"""The policy loss of GRPO and its relatives, and PPO's value loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlx.algorithms.importance import importance_weights
from rlx.algorithms.kl import kl_estimate
from rlx.algorithms.loss_inputs import LossInputs
from rlx.records import Floats, Metrics, TrainingSample, required

_MAX_LOG_RATIO = 40.0  # far outside any clip, and short of overflow
# Among a loss's sums, these prefix the name of a plug-in's figure: for its total, and for the tokens that it covers.
_FIGURE_TOTAL, _FIGURE_TOKENS = "figure total/", "figure tokens/"


Terms = tuple[Tensor, dict[str, Tensor]]  # a micro-batch's part of a loss, and figures to be added up


def concatenated(rows: Sequence[Floats | None], device: torch.device) -> Tensor:
    """Return one tensor over the tokens of several samples, from a column of each."""
    return torch.from_numpy(np.concatenate([required(row) for row in rows])).to(device, non_blocking=True)


def denominator(samples: Sequence[TrainingSample], normalization: str, max_new_tokens: int) -> float:
    """Return what a whole optimizer step's loss is divided by. Count it before skipping or splitting.

    Under `constant`, max_new_tokens is only a scale. It must not follow the turns or the limits that episodes met, or
    a token's weight would again depend on what was sampled.
    """
    lengths = [tokens for sample in samples if (tokens := sample.trained_tokens)]
    return {"token": sum(lengths), "sequence": len(lengths), "constant": len(lengths) * max_new_tokens}[normalization]


def plugin_figures(sums: Mapping[str, float]) -> Metrics:
    """Return the mean of each of a plug-in's figures, over the tokens of the calls that returned it."""
    names = sorted(key.removeprefix(_FIGURE_TOTAL) for key in sums if key.startswith(_FIGURE_TOTAL))
    return {name: sums[_FIGURE_TOTAL + name] / sums[_FIGURE_TOKENS + name] for name in names}


@dataclass(frozen=True)
class PolicyLoss:
    """This is the loss of GRPO and its relatives.

    A call gives one micro-batch's part of it. The parts add up to the same, however the optimizer step was split.
    """

    denominator: float
    kind: str = "clipped"
    normalization: str = "token"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    kl_coef: float = 0.0
    kl_estimator: str = "k3"
    correction: str = "none"
    importance_bounds: tuple[float, float] = (0.0, 2.0)
    entropy_coef: float = 0.0
    # In place of `kind`, the user's loss for each token. It also returns its figures, each summed over the tokens.
    plugin: Callable[[LossInputs], Terms] | None = None

    @property
    def splittable(self) -> bool:
        """GSPO's ratio and the sequence mask depend on the scores of a whole episode, and so may a plug-in."""
        return self.kind != "gspo" and self.correction != "sequence_mask" and not self.plugin

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef or self.plugin)

    def has_gradient(self, sample: TrainingSample) -> bool:
        """With the built-in surrogates alone, a sample whose advantages are all 0 has none, and needs no pass."""
        return bool(self.kl_coef or self.entropy_coef or self.plugin or required(sample.advantages).any())

    def __call__(
        self,
        scores: Sequence[Tensor],
        samples: Sequence[TrainingSample],
        entropy: Tensor | None = None,
        kept_logprobs: Tensor | None = None,
    ) -> Terms:
        """`scores` holds each sample's log-probabilities. Every tensor below is [tokens of all the samples].

        Under top-p and top-k, `kept_logprobs` take their place in all but the KL.
        """
        full_logprobs = torch.cat(list(scores))
        logprobs = full_logprobs if kept_logprobs is None else kept_logprobs
        lengths = [len(row) for row in scores]
        column = partial(concatenated, device=logprobs.device)

        def sequence_sum(values: Tensor) -> Tensor:
            return torch.cat([row.sum().expand(len(row)) for row in values.split(lengths)])

        episode_lengths = [sample.episode_tokens or tokens for sample, tokens in zip(samples, lengths, strict=True)]
        episode_length = column([np.repeat(np.array(episode_lengths, np.float32), lengths)])
        advantages = column([sample.advantages for sample in samples])
        has_old = samples[0].old_logprobs is not None
        old = column([sample.old_logprobs for sample in samples]) if has_old else logprobs.detach()

        if self.plugin:
            losses, totals = self.plugin(_loss_inputs(samples, logprobs, old, advantages, required(entropy)))
            sums = {_FIGURE_TOTAL + name: total for name, total in totals.items()}
            sums |= {_FIGURE_TOKENS + name: torch.tensor(len(logprobs)) for name in totals}
        else:
            log_ratio = sequence_sum(logprobs - old) / episode_length if self.kind == "gspo" else logprobs - old
            losses, clipped = self._surrogate(log_ratio.clamp(max=_MAX_LOG_RATIO).exp(), advantages, logprobs)
            sums = {"clipped": clipped.sum()}

        if self.correction != "none":
            log_mismatch = old - column([sample.sampler_logprobs for sample in samples])
            sequence_log_mismatch = sequence_sum(log_mismatch)
            log_weights = sequence_log_mismatch if self.kind == "gspo" else log_mismatch
            weights, outside = importance_weights(
                log_weights, sequence_log_mismatch / episode_length, self.correction, self.importance_bounds
            )
            losses = losses * weights
            sums["out_of_bounds"] = outside.sum()
        if self.kl_coef:
            reference = column([sample.reference_logprobs for sample in samples])
            kl = kl_estimate(full_logprobs, reference, self.kl_estimator)
            losses = losses + self.kl_coef * kl
            sums["kl"] = kl.detach().sum()
        if self.entropy_coef:
            losses = losses - self.entropy_coef * required(entropy)
        if entropy is not None:
            sums["entropy"] = entropy.detach().sum()

        loss = (losses / episode_length if self.normalization == "sequence" else losses).sum() / self.denominator
        return loss, sums | {"loss": loss.detach()}

    def _surrogate(self, ratio: Tensor, advantages: Tensor, logprobs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss of each token, and whether a clip decided it."""
        if self.kind == "reinforce":
            return -advantages * logprobs, torch.zeros_like(ratio, dtype=torch.bool)
        bounded = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        if self.kind == "cispo":
            return -advantages * bounded.detach() * logprobs, bounded != ratio
        unclipped = -advantages * ratio
        losses = torch.where(-advantages * bounded > unclipped, -advantages * bounded, unclipped)
        if self.dual_clip:
            losses = torch.where((advantages < 0) & (ratio > self.dual_clip), -advantages * self.dual_clip, losses)
        return losses, losses != unclipped


def _loss_inputs(
    samples: Sequence[TrainingSample], logprobs: Tensor, old: Tensor, advantages: Tensor, entropy: Tensor
) -> LossInputs:
    column = partial(concatenated, device=logprobs.device)
    has_reference = samples[0].reference_logprobs is not None
    sequence_index = np.repeat(np.arange(len(samples)), [sample.trained_tokens for sample in samples])
    return LossInputs(
        logprobs=logprobs,
        old_logprobs=old,
        sampler_logprobs=column([sample.sampler_logprobs for sample in samples]),
        reference_logprobs=column([sample.reference_logprobs for sample in samples]) if has_reference else None,
        advantages=advantages,
        entropy=entropy,
        sequence_index=torch.from_numpy(sequence_index).to(logprobs.device, non_blocking=True),
    )


@dataclass(frozen=True)
class ValueLoss:
    """This is PPO's loss for the critic: half the squared error of the values, with their change clipped."""

    tokens: int  # of the whole optimizer step
    clip: float | None

    splittable = True

    def __call__(self, scores: Sequence[Tensor], samples: Sequence[TrainingSample]) -> Terms:
        values = torch.cat(list(scores))
        returns = concatenated([sample.returns for sample in samples], values.device)
        errors = (values - returns).square()
        if self.clip:
            old = concatenated([sample.old_values for sample in samples], values.device)
            bounded = (values.clamp(old - self.clip, old + self.clip) - returns).square()
            errors = torch.where(bounded > errors, bounded, errors)
        loss = errors.sum() / (2 * self.tokens)
        return loss, {"value_loss": loss.detach()}
