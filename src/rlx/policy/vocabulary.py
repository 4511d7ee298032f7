"""Lets a teacher or a critic read the policy's samples when its vocabulary is padded to another size.

The policy can sample an id in its padding, which a narrower model has no embedding for. Such an id spells no text, so
the narrower model reads the episode without it.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.policy.base import Policy
from rlx.records import Batch, Scores, TokenSequence, TrainingSample

log = logging.getLogger(__name__)


def vocabulary_size(key: str, model: ModelConfig, tokenizer: ModelTokenizer) -> int:
    """The ids that this model has room for. It is refused unless they mean what they mean to the policy."""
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
class Narrowed:
    """A sample without the ids that a model lacks."""

    sample: TrainingSample
    rows: NDArray[np.intp]  # for each trained token of the original, the one of `sample` that follows the same text

    @classmethod
    def of(cls, sample: TrainingSample, size: int) -> Self:
        if all(sequence.token_ids.max(initial=0) < size for sequence in sample.sequences):
            return cls(sample, np.arange(sum(int(sequence.loss_mask.sum()) for sequence in sample.sequences)))
        sequences, rows, trained = [], [], 0
        for sequence in sample.sequences:
            kept = sequence.token_ids < size
            kept[-1] = True  # nothing reads the last token, but its place may be scored
            places = (kept.cumsum() - kept)[sequence.loss_mask]
            token_ids = sequence.token_ids[kept].clip(max=size - 1)
            loss_mask = np.isin(np.arange(len(token_ids)), places)
            sequences.append(TokenSequence(token_ids, loss_mask))
            rows.append(trained + loss_mask.cumsum()[places] - 1)
            trained += int(loss_mask.sum())
        joined = np.concatenate(rows)
        last_of_each_row = np.searchsorted(joined, np.arange(trained), side="right") - 1
        return cls(replace(sample, sequences=sequences, **sample.columns(last_of_each_row)), joined)


async def score_narrowed(model: Policy, batch: Batch, size: int) -> Scores:
    """What a model with `size` ids reads off the text before each trained token."""
    narrowed = [Narrowed.of(sample, size) for sample in batch.samples]
    scores = await model.score(replace(batch, samples=[each.sample for each in narrowed]))

    def widened(arrays: list[Any]) -> list[Any]:
        return [array[each.rows] for array, each in zip(arrays, narrowed, strict=True)]

    top_k_ids = None if scores.top_k_ids is None else widened(scores.top_k_ids)
    return replace(scores, values=widened(scores.values), top_k_ids=top_k_ids)
