"""How a token is scored. Another kind of model, or another kind of score, takes another scorer and nothing else."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.bulk import fetched
from rlx.config.policies import PolicyConfig
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import Indices, grow_forest
from rlx.models.head import ScoreRequest, TokenScores
from rlx.models.tree_attention import forest_inputs
from rlx.policy.base import Loss
from rlx.policy.context_parallel import ContextParallel
from rlx.policy.packing import distinct_tokens, pack
from rlx.policy.routing import Routing
from rlx.records import Batch, Ints, KeptSets, Metrics, MicroBatching, Scores, TokenSequence, TrainingSample

_GPU_BUDGET = 8192  # where nothing tells the size of the model
_CPU_BYTES = 1800 * 10**6
# Of activations, for each token and hidden unit: what a usual layer keeps, and what a scan in plain PyTorch adds.
_LAYER_BYTES, _SCAN_BYTES = 100, 250

# A rank with less to do than the others passes this through the model, since they need its shards.
FILLER = TrainingSample([TokenSequence(np.zeros(2, np.int32), np.array([False, True]))])


class Scorer(Protocol):
    """A scorer is what differs between the kinds of model: how samples go through the model and become scores."""

    filler: TrainingSample

    def expand(self, batch: Batch) -> Batch:
        """Returns the batch as the other methods take it. A sample may become several, each with some of its tokens."""

    def collect(self, batch: Batch, expanded: Batch, scores: Scores) -> Scores:
        """Returns the scores of `batch`, from those of what `expand` made of it."""

    def split(self, samples: Sequence[TrainingSample], micro_batching: MicroBatching) -> list[list[int]]:
        """Return the indices of the samples in each micro-batch. Those with nothing to score are in none."""

    def tokens(self, samples: Sequence[TrainingSample]) -> int:
        """Return the size of a micro-batch, as `split` counts it."""

    def passes(self, samples: Sequence[TrainingSample]) -> int:
        """Counts how often a micro-batch goes through the model. Ranks that share weights must do so equally often."""

    def __call__(self, batch: Batch) -> tuple[TokenScores, int]:
        """Return the scores of all the samples' trained tokens, and how many tokens the model ran over."""


class MicroBatchSplitter:
    """This splitter cuts samples into micro-batches, for a model that reads each token after those before it."""

    def __init__(self, share: bool) -> None:
        self._share = share

    def split(self, samples: Sequence[TrainingSample], micro_batching: MicroBatching) -> list[list[int]]:
        units = {index: unit for index, sample in enumerate(samples) if (unit := contexts(sample))}
        indices = list(units)
        batches = pack(list(units.values()), micro_batching.tokens, self._share, micro_batching.limit)
        return [[indices[position] for position in batch] for batch in batches]

    def tokens(self, samples: Sequence[TrainingSample]) -> int:
        return distinct_tokens([context for sample in samples for context in contexts(sample)], self._share)


class PackedMicroBatch:
    """This is a micro-batch packed into a forest, with this rank's inputs and the way from hidden states to scores."""

    def __init__(
        self, batch: Batch, share: bool, multiple: int, context: ContextParallel | None, device: torch.device
    ) -> None:
        sequences = [sequence for sample in batch.samples for sequence in _scored(sample)]
        forest = grow_forest([_context(sequence) for sequence in sequences], share)
        self._context = context
        self.forest, self.tokens = forest, len(forest)
        # A branch point has several successors, so targets cannot come from a shift: each names its parent node.
        rows = [path[_rows(sequence)] for path, sequence in zip(forest.paths, sequences, strict=True)]
        parents = np.concatenate(rows)
        token_ids, positions, attend = forest_inputs(forest.padded(multiple), device)
        local = context.shard(len(token_ids)) if context else slice(0, len(token_ids))
        self.sequences, self.paths, self.local = sequences, forest.paths, local  # for `RoutedNodes`
        self.token_ids, self.positions = token_ids[local], positions[local]
        self.attend = context.around(attend) if context else attend
        # Chosen on the host, since indexing by a mask on the device would wait for the device.
        is_local = (local.start <= parents) & (parents < local.stop)
        self._is_local = torch.tensor(is_local, device=device) if context else None
        self._parents = torch.tensor(parents[is_local] - local.start, device=device)
        self._request = score_request(batch, device, is_local)

    def scores(self, hidden: Tensor, score: Callable[[Tensor, ScoreRequest], TokenScores]) -> TokenScores:
        scores = score(hidden.index_select(0, self._parents), self._request)
        if self._context is None or self._is_local is None:
            return scores
        return TokenScores(
            **{name: self._context.join(rows, self._is_local) for name, rows in scores.tensors().items()}
        )


class NextTokenScorer:
    """This is the `Scorer` of a causal or scalar model, which gives each trained token a log-probability or a value."""

    filler = FILLER

    def __init__(
        self, model: CausalLM, share: bool, context: ContextParallel | None, routing: Routing | None = None
    ) -> None:
        self._model = model
        self._routing = routing
        self._share = share and model.takes_forests
        self._context = context
        self._splitter = MicroBatchSplitter(self._share)

    def expand(self, batch: Batch) -> Batch:
        return batch

    def collect(self, batch: Batch, expanded: Batch, scores: Scores) -> Scores:
        return scores

    def passes(self, samples: Sequence[TrainingSample]) -> int:
        sequences = sum(len(_scored(sample)) for sample in samples)
        return min(sequences, 1) if self._model.takes_forests else sequences

    def split(self, samples: Sequence[TrainingSample], micro_batching: MicroBatching) -> list[list[int]]:
        return self._splitter.split(samples, micro_batching)

    def tokens(self, samples: Sequence[TrainingSample]) -> int:
        return self._splitter.tokens(samples)

    def __call__(self, batch: Batch) -> tuple[TokenScores, int]:
        model = self._model
        if not model.takes_forests:
            return self._plain(batch)
        packed = PackedMicroBatch(batch, self._share, model.token_shards, self._context, model.device)
        recurrence: Any = model.recurrence_of(packed.forest)
        if recurrence and self._context:
            recurrence = self._context.around_recurrence(recurrence)
        with self._routed(batch, packed.sequences, packed.paths, packed.local):
            hidden = model.hidden(packed.token_ids, packed.positions, packed.attend, recurrence)
        return packed.scores(hidden, model.score), packed.tokens

    def _routed(
        self, batch: Batch, sequences: list[TokenSequence], paths: list[Indices], local: slice
    ) -> AbstractContextManager[None]:
        if self._routing is None or batch.samples[0] is self.filler:
            return nullcontext()
        return self._routing.over(sequences, paths, local)

    def _plain(self, batch: Batch) -> tuple[TokenScores, int]:
        model = self._model
        request = score_request(batch, model.device)
        sequences = [sequence for sample in batch.samples for sequence in _scored(sample)]
        starts = itertools.accumulate((int(sequence.loss_mask.sum()) for sequence in sequences), initial=0)
        scores = []
        for sequence, bounds in zip(sequences, itertools.pairwise(starts), strict=True):
            token_ids, rows = model.tensor(_context(sequence)), model.tensor(_rows(sequence))
            with self._routed(batch, [sequence], [np.arange(len(token_ids))], slice(0, len(token_ids))):
                scores.append(model.score_sequence(token_ids, rows, request.at(slice(*bounds))))
        return TokenScores.concatenate(scores), sum(len(_context(sequence)) for sequence in sequences)


def score_request(batch: Batch, device: torch.device, chosen: np.ndarray | slice = slice(None)) -> ScoreRequest:
    """Builds the request for the trained tokens of all the samples, in order, or for the chosen ones among them."""

    def targets(sample: TrainingSample) -> Ints:
        trained = np.concatenate([sequence.token_ids[sequence.loss_mask] for sequence in sample.sequences])
        return trained if sample.top_k_ids is None else np.column_stack([trained, fetched(sample.top_k_ids)])

    joined = torch.tensor(np.concatenate(list(map(targets, batch.samples)))[chosen], dtype=torch.int64, device=device)
    kept_sets = KeptSets.concatenate([sample.kept_sets for sample in batch.samples])
    return ScoreRequest(
        joined, batch.temperature, batch.top_k, batch.vocabulary_size, batch.entropy, kept_sets and kept_sets[chosen]
    )


def default_micro_batching(policy: PolicyConfig, model: Any, device: torch.device) -> MicroBatching:
    """Chooses for a model with this transformers config. It ignores free memory, so that a CPU run is reproducible."""
    recompute = bool(policy.activation_checkpointing)
    if tokens := policy.micro_batch_tokens:
        return MicroBatching(tokens, tokens, recompute)
    if device.type != "cpu":
        tokens = _GPU_BUDGET * policy.context_parallel
        return MicroBatching(tokens, tokens, recompute)
    scans = sum(kind in ("linear_attention", "hybrid") for kind in getattr(model, "layer_types", None) or ())
    bytes_per_token = model.hidden_size * (_LAYER_BYTES * model.num_hidden_layers + _SCAN_BYTES * scans)
    tokens = min(max(_CPU_BYTES // bytes_per_token, 512), 4 * _GPU_BUDGET) * policy.context_parallel
    return MicroBatching(tokens, 4 * tokens, recompute)


def contexts(sample: TrainingSample) -> list[Ints]:
    """Returns the token sequences that the model must read to score the sample."""
    return [_context(sequence) for sequence in _scored(sample)]


def with_sequence_count(batch: Batch) -> Batch:
    """Fill in `sequences_in_step` where the caller has not, for a batch that is a whole optimizer step."""
    count = batch.sequences_in_step or sum(len(_scored(sample)) for sample in batch.samples)
    return replace(batch, sequences_in_step=count)


def by_sample(rows: Tensor, samples: Sequence[TrainingSample]) -> list[Tensor]:
    """Splits a tensor that has a row for each trained token of the samples."""
    return list(rows.split([sample.trained_tokens for sample in samples]))


def apply_loss(loss: Loss, scores: TokenScores, samples: Sequence[TrainingSample]) -> tuple[Tensor, dict[str, Tensor]]:
    """Calls the loss with each sample's scores. Whatever else the batch asked for goes to it by name."""
    further = scores.tensors()
    return loss(by_sample(further.pop("values"), samples), samples, **further)


def to_record(scores: TokenScores, samples: Sequence[TrainingSample], tokens: int, sums: Metrics) -> Scores:
    """Copies a micro-batch's scores to the host, and splits them by sample."""

    def arrays(rows: Tensor) -> list[Any]:
        return [part.numpy() for part in by_sample(rows.detach().cpu(), samples)]

    if scores.top_k_ids is not None:
        most_probable = arrays(scores.values.amax(1))
        return Scores(most_probable, tokens, sums, arrays(scores.top_k_ids), top_k_logprobs=arrays(scores.values))
    kept = None if scores.kept_logprobs is None else arrays(scores.kept_logprobs)
    return Scores(arrays(scores.values), tokens, sums, kept_logprobs=kept)


def _scored(sample: TrainingSample) -> list[TokenSequence]:
    return [sequence for sequence in sample.sequences if sequence.loss_mask.any()]


def _rows(sequence: TokenSequence) -> np.ndarray:
    """Returns the positions whose outputs give the scores of the trained tokens."""
    positions = np.flatnonzero(sequence.loss_mask)
    return positions if sequence.scored_after else positions - 1


def _context(sequence: TokenSequence) -> Ints:
    """Returns the tokens that the model must read to score the last trained one."""
    return sequence.token_ids[: _rows(sequence)[-1] + 1]
