"""Splits an episode that is too long for one micro-batch into its sequences, where the loss allows that."""

from collections.abc import Callable, Sequence
from typing import Any

from rlx.bulk import concatenate
from rlx.errors import DeviceMemoryError
from rlx.policy.base import Loss
from rlx.policy.packing import distinct_tokens
from rlx.policy.scoring import contexts
from rlx.records import Scores, TrainingSample


def may_split(loss: Loss | None) -> bool:
    """Scoring has no loss, and can always be split. A loss that does not say is given whole samples."""
    return loss is None or getattr(loss, "splittable", False)


def is_longer(sample: TrainingSample, tokens: int, share: bool) -> bool:
    """Return whether a pass over this sample alone runs over more than so many tokens."""
    at_most = sum(len(sequence.token_ids) for sequence in sample.sequences)  # which is much faster to count
    return at_most > tokens and distinct_tokens(contexts(sample), share) > tokens


def split_long(samples: Sequence[TrainingSample], limit: int, share: bool) -> list[list[TrainingSample]]:
    """Returns the pieces of each sample: itself, or one for each sequence. Packing joins again those that fit."""
    return [_by_sequence(sample) if is_longer(sample, limit, share) else [sample] for sample in samples]


def rejoin(scores: Scores, pieces: Sequence[Sequence[TrainingSample]]) -> Scores:
    """Turns the scores of all the pieces, in order, into those of the samples that they came from."""

    def joined(arrays: list[Any]) -> list[Any]:
        rows = iter(arrays)
        return [concatenate([next(rows) for _ in parts]) for parts in pieces]

    return scores.map_arrays(joined)


def describe_failure(
    error: DeviceMemoryError,
    begun: Sequence[Sequence[TrainingSample]],
    tokens: Callable[[Sequence[TrainingSample]], int],
    loss: Loss | None,
    in_flight: int = 1,
) -> None:
    """Note on the error what the driver needs to go on with less. The last micro-batches begun were in flight."""
    failed = max(begun[-in_flight:], key=tokens, default=[])
    sequences = sum(len(contexts(sample)) for sample in failed)
    error.tokens = max(map(tokens, begun), default=0)
    error.divisible = len(failed) > 1 or (sequences > 1 and may_split(loss))


def _by_sequence(sample: TrainingSample) -> list[TrainingSample]:
    pieces = []
    start = 0
    for sequence in sample.sequences:
        if trained := int(sequence.loss_mask.sum()):
            columns = sample.columns(slice(start, start + trained))
            pieces.append(TrainingSample([sequence], **columns, episode_tokens=sample.trained_tokens))
            start += trained
    return pieces
