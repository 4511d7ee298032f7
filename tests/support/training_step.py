"""A training step of a given size, for holding the estimate of memory to a real GPU and to a fake one."""

import numpy as np

from rlx.algorithms.losses import PolicyLoss
from rlx.records import Batch, TokenSequence, TrainingSample

_PROMPT = 32


def batch_of(tokens):
    """Two answers that share no prefix, and over which the model runs for exactly so many tokens."""
    length, samples = tokens // 2 + 1, []
    for first in (1, 2):
        token_ids = (first + np.arange(length, dtype=np.int32)) % 1000
        sequence = TokenSequence(token_ids, np.arange(length) >= _PROMPT)
        samples.append(TrainingSample([sequence], *np.ones((2, length - _PROMPT), np.float32)))
    return Batch(samples)


async def accumulate(policy, tokens):
    scores = await policy.accumulate(batch_of(tokens), PolicyLoss(tokens))
    assert scores.tokens_computed == tokens
