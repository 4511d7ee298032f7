"""Scores a masked model. Each forward pass becomes a sample, so that memory is that of one pass and not of all."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from rlx.config.diffusion import Diffusion
from rlx.models.canvas import ForwardInput, ScoringPass
from rlx.models.head import TokenScores
from rlx.models.masked_lm import MaskedLM
from rlx.policy.scoring import score_request
from rlx.records import Batch, MicroBatching, Scores, TokenSequence, TrainingSample


@dataclass(frozen=True, slots=True, kw_only=True)
class PassSample(TrainingSample):
    """This is a sample that is trained on only those tokens of one answer that a single forward pass scores."""

    scoring_pass: ScoringPass
    source: int  # the index in the batch of the sample that it came from
    token_indices: NDArray[np.intp]  # of its trained tokens among that sample's


class MaskedScorer:
    """This is the `Scorer` of a masked model. Its loss must be a sum over tokens, so that the passes' losses add up."""

    def __init__(self, model: MaskedLM, diffusion: Diffusion) -> None:
        self._model = model
        self._mask_builder = model.mask_builder(diffusion)
        token_ids = np.array([1 if model.mask_id == 0 else 0], np.int32)  # any but the mask, which has no score
        first = np.zeros(1, np.intp)
        self.filler: TrainingSample = PassSample(
            [TokenSequence(token_ids, np.ones(1, bool))],
            scoring_pass=ScoringPass(ForwardInput(token_ids, 0), first),
            source=0,
            token_indices=first,
        )

    def expand(self, batch: Batch) -> Batch:
        samples: list[TrainingSample] = []
        for source, sample in enumerate(batch.samples):
            samples += self._split_by_pass(sample, source, batch.seed)
        return replace(batch, samples=samples)

    def collect(self, batch: Batch, expanded: Batch, scores: Scores) -> Scores:
        values = [np.zeros(sample.trained_tokens, np.float32) for sample in batch.samples]
        for sample, row in zip(_as_passes(expanded.samples), scores.values, strict=True):
            values[sample.source][sample.token_indices] = row
        return replace(scores, values=values)

    def passes(self, samples: Sequence[TrainingSample]) -> int:
        return min(len(samples), 1)

    def tokens(self, samples: Sequence[TrainingSample]) -> int:
        return sum(_input_lengths(samples))

    def split(self, samples: Sequence[TrainingSample], micro_batching: MicroBatching) -> list[list[int]]:
        """The inputs of a micro-batch have one length, since not every model heeds padding."""
        lengths = _input_lengths(samples)
        by_length = sorted(range(len(samples)), key=lambda index: lengths[index])
        batches = []
        for length, group in itertools.groupby(by_length, lambda index: lengths[index]):
            indices = list(group)
            size = max(1, micro_batching.tokens // length)
            batches += [indices[start : start + size] for start in range(0, len(indices), size)]
        return batches

    def __call__(self, batch: Batch) -> tuple[TokenScores, int]:
        model = self._model
        scoring_passes = [sample.scoring_pass for sample in _as_passes(batch.samples)]
        logits = model.logits([each.inputs for each in scoring_passes], [each.positions for each in scoring_passes])
        scores = score_request(batch, model.device).of_logits(logits)
        weights = np.concatenate([np.full(len(each.positions), each.weights, np.float32) for each in scoring_passes])
        weighted = scores.values * torch.from_numpy(weights).to(model.device)
        return replace(scores, values=weighted), self.tokens(batch.samples)

    def _split_by_pass(self, sample: TrainingSample, source: int, seed: int) -> Iterator[PassSample]:
        episode_tokens = sample.episode_tokens or sample.trained_tokens
        trained_before = 0
        for sequence in sample.sequences:
            token_ids, loss_mask = sequence.token_ids, sequence.loss_mask
            sampled = loss_mask if sequence.sampled is None else sequence.sampled
            index_of = trained_before + np.cumsum(loss_mask) - 1
            trained_before += int(loss_mask.sum())
            for answer in sequence.answers():
                prompt = token_ids[: answer.start]
                for scoring_pass in self._mask_builder.scoring_passes(
                    prompt, token_ids[answer], loss_mask[answer], seed
                ):
                    scored = np.zeros_like(loss_mask)
                    scored[answer.start + scoring_pass.positions] = True
                    yield PassSample(
                        [TokenSequence(token_ids, scored, sampled)],
                        **sample.columns(index_of[scored]),
                        episode_tokens=episode_tokens,
                        scoring_pass=scoring_pass,
                        source=source,
                        token_indices=index_of[scored],
                    )


def _as_passes(samples: Sequence[TrainingSample]) -> list[PassSample]:
    passes = [sample for sample in samples if isinstance(sample, PassSample)]
    assert len(passes) == len(samples), "The batch has not been through `expand`."
    return passes


def _input_lengths(samples: Sequence[TrainingSample]) -> list[int]:
    return [len(sample.scoring_pass.inputs.token_ids) for sample in _as_passes(samples)]
