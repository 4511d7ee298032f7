"""Lets a teacher or a critic read the policy's samples when its vocabulary is padded to another size.

The policy can sample an id in its padding, which a narrower model has no embedding for. Such an id spells no text, so
the narrower model reads the episode without it.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.policy.base import Policy
from rlx.records import Batch, Scores, TokenSequence, TrainingSample

log = logging.getLogger(__name__)


def checked_vocabulary_size(key: str, model: ModelConfig, tokenizer: ModelTokenizer) -> int:
    """Return how many embeddings this model has. It is refused unless its ids mean what they mean to the policy."""
    pretrained.check_same_tokens(key, model, tokenizer.pretrained)
    size: int = pretrained.load_config(model).get_text_config().vocab_size
    lacking = {
        id: token for token, id in tokenizer.pretrained.get_vocab().items() if size <= id < tokenizer.vocabulary_size
    }
    if ordinary := lacking.keys() - tokenizer.pretrained.added_tokens_decoder.keys():
        raise UserError(
            f"{key}={model.name} has {size} embeddings, and so lacks tokens of the policy, such as "
            f"{lacking[min(ordinary)]!r}. Choose a model of the policy's family."
        )
    if lacking:
        tokens = ", ".join(lacking[id] for id in sorted(lacking))
        log.warning("%s=%s reads episodes without the added tokens that it lacks: %s", key, model.name, tokens)
    return size


@dataclass(frozen=True)
class RestrictedSample:
    """This is a sample without the ids that a model lacks."""

    sample: TrainingSample
    rows: NDArray[np.intp]  # for each trained token of the original, the one of `sample` that follows the same text


def restrict_to_vocabulary(sample: TrainingSample, size: int) -> RestrictedSample:
    if all(sequence.token_ids.max(initial=0) < size for sequence in sample.sequences):
        return RestrictedSample(sample, np.arange(sample.trained_tokens))
    sequences, rows_by_sequence, trained_tokens = [], [], 0
    for sequence in sample.sequences:
        kept = sequence.token_ids < size
        kept[-1] = True  # nothing reads the last token, but its position may be scored
        trained_positions = (kept.cumsum() - kept)[sequence.loss_mask]
        token_ids = sequence.token_ids[kept].clip(max=size - 1)
        loss_mask = np.isin(np.arange(len(token_ids)), trained_positions)
        sequences.append(TokenSequence(token_ids, loss_mask))
        rows_by_sequence.append(trained_tokens + loss_mask.cumsum()[trained_positions] - 1)
        trained_tokens += int(loss_mask.sum())
    rows = np.concatenate(rows_by_sequence)
    last_of_each_row = np.searchsorted(rows, np.arange(trained_tokens), side="right") - 1
    return RestrictedSample(replace(sample, sequences=sequences, **sample.columns(last_of_each_row)), rows)


async def score_within_vocabulary(model: Policy, batch: Batch, size: int) -> Scores:
    """Return what a model with `size` ids reads off the text before each trained token."""
    restricted = [restrict_to_vocabulary(sample, size) for sample in batch.samples]
    scores = await model.score(replace(batch, samples=[each.sample for each in restricted]))

    def for_all_tokens(arrays: list[Any]) -> list[Any]:
        return [
            array if each.sample is sample else array[each.rows]
            for array, each, sample in zip(arrays, restricted, batch.samples, strict=True)
        ]

    return scores.map_arrays(for_all_tokens)
