"""A masked model as a policy. A sample becomes a sample for each pass, so memory is that of one pass, not of all."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlx.config.diffusion import Diffusion
from rlx.config.policies import PolicyConfig
from rlx.models.canvas import Reading, View
from rlx.models.head import Query
from rlx.models.masked_lm import MaskedLM
from rlx.policy.base import Loss
from rlx.policy.fsdp import FsdpPolicy
from rlx.records import Batch, Ints, MicroBatching, Scores, TrainingSample


@dataclass(frozen=True, slots=True, kw_only=True)
class Pass(TrainingSample):
    """The part of a sample that one reading scores."""

    reading: Reading
    targets: Ints


class MaskedScorer:
    def __init__(self, model: MaskedLM) -> None:
        self._model, token = model, np.full(1, model.mask_id == 0, np.int32)  # any but the mask, which has no score
        reading = Reading(View(token, 0), np.zeros(1, np.intp))
        self.filler: TrainingSample = Pass([], *np.zeros((2, 1), np.float32), reading=reading, targets=token)

    def passes(self, samples: Sequence[TrainingSample]) -> int:
        return min(len(samples), 1)

    def tokens(self, samples: Sequence[Any]) -> int:
        return sum(len(sample.reading.view.token_ids) for sample in samples)

    def split(self, samples: Sequence[Any], micro_batching: MicroBatching) -> list[list[int]]:
        def length(index: int) -> int:
            return len(samples[index].reading.view.token_ids)

        batches = []
        for tokens, group in itertools.groupby(sorted(range(len(samples)), key=length), length):
            indices, size = list(group), max(1, micro_batching.tokens // tokens)
            batches += [indices[start : start + size] for start in range(0, len(indices), size)]
        return batches

    def __call__(self, batch: Batch) -> tuple[list[Tensor], int]:
        model, passes = self._model, [sample for sample in batch.samples if isinstance(sample, Pass)]
        readings = [own.reading for own in passes]
        logits = model.logits([reading.view for reading in readings], [reading.places for reading in readings])
        query = Query(model.tensor(np.concatenate([own.targets for own in passes])), batch.temperature)
        weights = np.concatenate([np.full(len(reading.places), reading.weights, np.float32) for reading in readings])
        scores = query.of_logits(logits) * torch.from_numpy(weights).to(model.device)
        tokens = sum(len(reading.view.token_ids) for reading in readings)
        return list(scores.split([len(reading.places) for reading in readings])), tokens


class MaskedPolicy(FsdpPolicy):
    kind = MaskedLM
    model: MaskedLM

    def __init__(self, config: PolicyConfig, *, diffusion: Diffusion, **context: Any) -> None:
        super().__init__(config, **context)
        self._diffusion = diffusion

    def _make_scorer(self) -> MaskedScorer:
        self._painter = self.model.painter(self._diffusion)
        return MaskedScorer(self.model)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        """The loss is a sum over tokens, so those of the passes add up to the samples'."""
        parts = [(number, *part) for number, own in enumerate(batch.samples) for part in self._passes(own, batch.seed)]
        scores = await super()._run(replace(batch, samples=[own for _, _, own in parts]), loss)
        values = [np.zeros(sample.trained_tokens, np.float32) for sample in batch.samples]
        for (number, indices, _), row in zip(parts, scores.values, strict=True):
            values[number][indices] = row
        return replace(scores, values=values)

    def _passes(self, sample: TrainingSample, seed: int) -> Iterator[tuple[NDArray[np.intp], Pass]]:
        """Each with the indices of its tokens among the sample's trained ones."""
        before = 0
        for sequence in sample.sequences:
            token_ids, index_of = sequence.token_ids, before + np.cumsum(sequence.loss_mask) - 1
            before += int(sequence.loss_mask.sum())
            for span in sequence.answers():
                for reading in self._painter.readings(
                    token_ids[: span.start], token_ids[span], sequence.loss_mask[span], seed
                ):
                    indices = index_of[span][reading.places]
                    targets = token_ids[span][reading.places]
                    yield indices, Pass([], **sample.columns(indices), reading=reading, targets=targets)
