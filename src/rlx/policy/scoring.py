"""How a token is scored. Another kind of model, or another kind of score, takes another scorer and nothing else."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.models.causal_lm import CausalLM
from rlx.models.forest import grow_forest
from rlx.models.head import Head
from rlx.models.tree_attention import forest_inputs
from rlx.policy.context_parallel import ContextParallel
from rlx.policy.packing import pack
from rlx.records import Ints, Sample, TokenSequence

_GPU_BUDGET = 8192
_CPU_BYTES = 1800 * 10**6

# A rank with less to do than the others passes this through the model, since they need its shards.
FILLER = Sample([TokenSequence(np.zeros(2, np.int32), np.array([False, True]))], *np.zeros((2, 1), np.float32))


class Scorer(Protocol):
    def split(self, samples: Sequence[Sample]) -> list[list[int]]:
        """The indices of the samples in each micro-batch. Those with nothing to score are in none."""

    def passes(self, samples: Sequence[Sample]) -> int:
        """How often a micro-batch goes through the model. Ranks that share weights must do so equally often."""

    def __call__(self, samples: Sequence[Sample], temperature: float) -> tuple[list[Tensor], int]:
        """The scores of each sample's trained tokens, and how many tokens the model ran over."""


class Splitter:
    """Cuts samples into micro-batches for a model with this transformers config, over so many ranks."""

    def __init__(self, config: Any, device: torch.device, budget: int | None, share: bool, ranks: int) -> None:
        self._share, automatic = share, [ranks * size for size in _automatic_budget(config, device)]
        self._budget, self._limit = (budget, budget) if budget else automatic

    def __call__(self, samples: Sequence[Sample]) -> list[list[int]]:
        units = {index: unit for index, sample in enumerate(samples) if (unit := list(map(_context, _scored(sample))))}
        indices, batches = list(units), pack(list(units.values()), self._budget, self._share, self._limit)
        return [[indices[place] for place in batch] for batch in batches]


class Packed:
    """A micro-batch as a forest: the inputs of this rank, and the way from their hidden states to scores."""

    def __init__(
        self,
        samples: Sequence[Sample],
        share: bool,
        multiple: int,
        context: ContextParallel | None,
        device: torch.device,
    ) -> None:
        sequences = [sequence for sample in samples for sequence in _scored(sample)]
        forest = grow_forest([_context(sequence) for sequence in sequences], share)
        self._samples, self._context, self.tokens = samples, context, len(forest)
        # A branch point has several successors, so targets cannot come from a shift: each names its parent node.
        rows = [path[_rows(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        targets = [sequence.token_ids[sequence.loss_mask] for sequence in sequences]
        self._parents, self._targets = (
            torch.tensor(np.concatenate(parts), device=device).long() for parts in (rows, targets)
        )
        token_ids, positions, attend = forest_inputs(forest.padded(multiple), device)
        self._stretch = context.stretch(len(token_ids)) if context else slice(0, len(token_ids))
        self.token_ids, self.positions = token_ids[self._stretch], positions[self._stretch]
        self.attend = context.around(attend) if context else attend

    def scores(self, hidden: Tensor, head: Head, temperature: float) -> list[Tensor]:
        own = (self._stretch.start <= self._parents) & (self._parents < self._stretch.stop)
        rows = hidden.index_select(0, self._parents[own] - self._stretch.start)
        logprobs = head.logprobs(rows, self._targets[own], temperature)
        return _by_sample(self._context.join(logprobs, own) if self._context else logprobs, self._samples)


class NextTokenScorer:
    """The log-probability of each trained token, given the tokens before it."""

    def __init__(self, model: CausalLM, budget: int | None, share: bool, context: ContextParallel | None) -> None:
        self._model, self._share, self._context = model, share and model.takes_forests, context
        ranks = context.group.size() if context else 1
        self._splitter = Splitter(model.module.config.get_text_config(), model.device, budget, self._share, ranks)

    def passes(self, samples: Sequence[Sample]) -> int:
        sequences = sum(len(_scored(sample)) for sample in samples)
        return min(sequences, 1) if self._model.takes_forests else sequences

    def split(self, samples: Sequence[Sample]) -> list[list[int]]:
        return self._splitter(samples)

    def __call__(self, samples: Sequence[Sample], temperature: float) -> tuple[list[Tensor], int]:
        model = self._model
        if not model.takes_forests:
            logprobs, tokens = self._plain(
                [sequence for sample in samples for sequence in _scored(sample)], temperature
            )
            return _by_sample(logprobs, samples), tokens
        packed = Packed(samples, self._share, model.stretches, self._context, model.device)
        hidden = model.hidden(packed.token_ids, packed.positions, packed.attend)
        return packed.scores(hidden, model.head, temperature), packed.tokens

    def _plain(self, sequences: list[TokenSequence], temperature: float) -> tuple[Tensor, int]:
        model, logprobs = self._model, []
        for sequence in sequences:
            logits, _ = model.plain(model.tensor(_context(sequence)), model.tensor(_rows(sequence)))
            targets = model.tensor(sequence.token_ids[sequence.loss_mask])
            logprobs.append(-torch.nn.functional.cross_entropy(logits / temperature, targets, reduction="none"))
        return torch.cat(logprobs), sum(len(_context(sequence)) for sequence in sequences)


def _automatic_budget(config: Any, device: torch.device) -> tuple[int, int]:
    """Tokens in a micro-batch, and how far that may stretch to keep a tree whole. A GPU has no room to stretch."""
    if device.type != "cpu":
        return _GPU_BUDGET, _GPU_BUDGET
    bytes_per_token = 100 * config.hidden_size * config.num_hidden_layers  # of activations, for a usual decoder
    budget = min(max(_CPU_BYTES // bytes_per_token, 512), 4 * _GPU_BUDGET)
    return budget, 4 * budget


def _by_sample(scores: Tensor, samples: Sequence[Sample]) -> list[Tensor]:
    return list(
        scores.split([sum(int(sequence.loss_mask.sum()) for sequence in sample.sequences) for sample in samples])
    )


def _scored(sample: Sample) -> list[TokenSequence]:
    return [sequence for sequence in sample.sequences if sequence.loss_mask.any()]


def _rows(sequence: TokenSequence) -> np.ndarray:
    """The positions whose outputs predict the trained tokens."""
    return np.flatnonzero(sequence.loss_mask) - 1


def _context(sequence: TokenSequence) -> Ints:
    """The tokens that the model must see: all before the last trained one."""
    return sequence.token_ids[: _rows(sequence)[-1] + 1]
