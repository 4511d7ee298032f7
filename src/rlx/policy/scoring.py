"""How a token is scored. Another kind of model, or another kind of score, takes another scorer and nothing else."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.models.causal_lm import CausalLM
from rlx.models.forest import grow_forest
from rlx.policy.context_parallel import ContextParallel
from rlx.policy.packing import pack
from rlx.records import Ints, Sample, TokenSequence

_GPU_BUDGET = 8192
_CPU_BYTES = 1800 * 10**6


class Scorer(Protocol):
    def split(self, samples: Sequence[Sample]) -> list[list[int]]:
        """The indices of the samples in each micro-batch. Those with nothing to score are in none."""

    def passes(self, samples: Sequence[Sample]) -> int:
        """How often a micro-batch goes through the model. Ranks that share weights must do so equally often."""

    def __call__(self, samples: Sequence[Sample], temperature: float) -> tuple[list[Tensor], int]:
        """The scores of each sample's trained tokens, and how many tokens the model ran over."""


class NextTokenScorer:
    """The log-probability of each trained token, given the tokens before it."""

    def __init__(self, model: CausalLM, budget: int | None, share: bool, context: ContextParallel | None) -> None:
        self._model, self._share, self._context = model, share and model.takes_forests, context
        ranks = context.group.size() if context else 1
        self._budget, self._limit = (budget, budget) if budget else (ranks * size for size in _automatic_budget(model))

    def passes(self, samples: Sequence[Sample]) -> int:
        sequences = sum(len(_scored(sample)) for sample in samples)
        return min(sequences, 1) if self._model.takes_forests else sequences

    def split(self, samples: Sequence[Sample]) -> list[list[int]]:
        units = {index: unit for index, sample in enumerate(samples) if (unit := list(map(_context, _scored(sample))))}
        indices = list(units)
        return [
            [indices[i] for i in batch] for batch in pack(list(units.values()), self._budget, self._share, self._limit)
        ]

    def __call__(self, samples: Sequence[Sample], temperature: float) -> tuple[list[Tensor], int]:
        sequences = [sequence for sample in samples for sequence in _scored(sample)]
        logprobs, tokens = (self._packed if self._model.takes_forests else self._plain)(sequences, temperature)
        lengths = [sum(int(sequence.loss_mask.sum()) for sequence in sample.sequences) for sample in samples]
        return list(logprobs.split(lengths)), tokens

    def _packed(self, sequences: list[TokenSequence], temperature: float) -> tuple[Tensor, int]:
        model = self._model
        forest = grow_forest([_context(sequence) for sequence in sequences], self._share)
        # A branch point has several successors, so targets cannot come from a shift: each names its parent node.
        rows = [path[_rows(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        parents = model.tensor(np.concatenate(rows))
        targets = model.tensor(np.concatenate([sequence.token_ids[sequence.loss_mask] for sequence in sequences]))
        token_ids, positions, attend = model.inputs_of(forest)
        if not (context := self._context):
            hidden = model.hidden(token_ids, positions, attend).index_select(0, parents)
            return model.head.logprobs(hidden, targets, temperature), len(forest)
        stretch = context.stretch(len(token_ids))
        own = (stretch.start <= parents) & (parents < stretch.stop)
        hidden = model.hidden(token_ids[stretch], positions[stretch], context.around(attend))
        logprobs = model.head.logprobs(hidden.index_select(0, parents[own] - stretch.start), targets[own], temperature)
        return context.join(logprobs, own), len(forest)

    def _plain(self, sequences: list[TokenSequence], temperature: float) -> tuple[Tensor, int]:
        model, logprobs = self._model, []
        for sequence in sequences:
            logits, _ = model.plain(model.tensor(_context(sequence)), model.tensor(_rows(sequence)))
            targets = model.tensor(sequence.token_ids[sequence.loss_mask])
            logprobs.append(-torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none"))
        return torch.cat(logprobs), sum(len(_context(sequence)) for sequence in sequences)


def _automatic_budget(model: CausalLM) -> tuple[int, int]:
    """Tokens in a micro-batch, and how far that may stretch to keep a tree whole. A GPU has no room to stretch."""
    if model.device.type != "cpu":
        return _GPU_BUDGET, _GPU_BUDGET
    config = model.module.config.get_text_config()
    bytes_per_token = 100 * config.hidden_size * config.num_hidden_layers  # of activations, for a usual decoder
    budget = min(max(_CPU_BYTES // bytes_per_token, 512), 4 * _GPU_BUDGET)
    return budget, 4 * budget


def _scored(sample: Sample) -> list[TokenSequence]:
    return [sequence for sequence in sample.sequences if sequence.loss_mask.any()]


def _rows(sequence: TokenSequence) -> np.ndarray:
    """The positions whose outputs predict the trained tokens."""
    return np.flatnonzero(sequence.loss_mask) - 1


def _context(sequence: TokenSequence) -> Ints:
    """The tokens that the model must see: all before the last trained one."""
    return sequence.token_ids[: _rows(sequence)[-1] + 1]
