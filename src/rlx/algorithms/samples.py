"""The stages of an update that need no model. Each is a function from training samples to training samples."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rlx.algorithms.advantages import whiten
from rlx.algorithms.kl import kl_estimate
from rlx.algorithms.turns import token_advantages
from rlx.records import Floats, ScoredEpisode, Scores, TrainingSample, required


def training_sample(episode: ScoredEpisode, step: int) -> TrainingSample:
    """Give each sampled token its advantage. `step` is the version of the weights that will train."""
    trajectory = episode.trajectory
    assert trajectory.kept_sets is None or len(trajectory.kept_sets.sizes) == trajectory.generated_tokens
    return TrainingSample(
        trajectory.sequences,
        advantages=token_advantages(episode),
        sampler_logprobs=trajectory.logprobs,
        on_policy=bool((trajectory.versions == step).all()),
        kept_sets=trajectory.kept_sets,
    )


def with_old_logprobs(sample: TrainingSample, scores: Scores, row: int) -> TrainingSample:
    """Take this row of the scores, which the weights at the start of the step gave, as the old log-probabilities."""
    logprobs = scores.values[row]
    if sample.kept_sets is None:
        return replace(sample, old_logprobs=logprobs)
    return replace(sample, old_logprobs=required(scores.kept_logprobs)[row], old_full_logprobs=logprobs)


def old_over_vocabulary(sample: TrainingSample) -> Floats | None:
    """Return the old log-probabilities that compare with a reference's or a teacher's, which know no kept sets."""
    return sample.old_logprobs if sample.kept_sets is None else sample.old_full_logprobs


def keep_least_likely_tokens(sample: TrainingSample, block_size: int, fraction: float) -> TrainingSample:
    """Keep, as JustGRPO does, a fraction of each block: the tokens that the sampler found least likely."""
    sampler_logprobs = required(sample.sampler_logprobs)
    kept = np.zeros(len(sampler_logprobs), bool)
    sequences = []
    answer_start = 0  # like the other positions here, among the sample's sampled tokens
    for sequence in sample.sequences:
        sequence_start = answer_start
        for answer in sequence.answers():
            answer_end = answer_start + answer.stop - answer.start
            for block_start in range(answer_start, answer_end, block_size):
                block = sampler_logprobs[block_start : min(block_start + block_size, answer_end)]
                least_likely = np.argsort(block, kind="stable")[: math.ceil(fraction * len(block))]
                kept[block_start + least_likely] = True
            answer_start = answer_end
        loss_mask = sequence.loss_mask.copy()
        loss_mask[sequence.loss_mask] = kept[sequence_start:answer_start]
        sequences.append(replace(sequence, loss_mask=loss_mask, sampled=sequence.loss_mask))
    return replace(sample, sequences=sequences, **sample.columns(np.flatnonzero(kept)))


def kl_to_reference(sample: TrainingSample, estimator: str) -> Floats:
    """Estimate, for each token, the KL from the policy at the start of the step to the reference."""
    old = torch.from_numpy(required(old_over_vocabulary(sample)))
    reference = torch.from_numpy(required(sample.reference_logprobs))
    return kl_estimate(old, reference, estimator).numpy()


def subtract_penalties(samples: Sequence[TrainingSample], penalties: Sequence[Floats]) -> list[TrainingSample]:
    return [
        replace(sample, advantages=required(sample.advantages) - penalty)
        for sample, penalty in zip(samples, penalties, strict=True)
    ]


def whiten_advantages(samples: Sequence[TrainingSample]) -> list[TrainingSample]:
    whitened = whiten([required(sample.advantages) for sample in samples])
    return [replace(sample, advantages=advantages) for sample, advantages in zip(samples, whitened, strict=True)]


def clamp_advantages(
    samples: Sequence[TrainingSample], low: float | None, high: float | None
) -> tuple[list[TrainingSample], float]:
    """Return the samples with each token's advantage within the bounds, and the share of tokens that were outside."""
    clamped = [replace(sample, advantages=np.clip(required(sample.advantages), low, high)) for sample in samples]
    changed = sum(np.count_nonzero(old.advantages != new.advantages) for old, new in zip(samples, clamped, strict=True))
    return clamped, int(changed) / max(sum(sample.trained_tokens for sample in samples), 1)


def scale_advantages(samples: Sequence[TrainingSample], factor: float) -> list[TrainingSample]:
    return [replace(sample, advantages=factor * required(sample.advantages)) for sample in samples]
