"""Random token sequences that share prefixes as prompts, samples and turns do."""

import numpy as np

from rlx.records import TokenSequence, TrainingSample


def random_sequences(rng, count, vocabulary=40, branch=20):
    """Each starts afresh or branches off an earlier one at any depth. Some repeat one, or are a prefix of one."""
    sequences = []
    for _ in range(count):
        stem = sequences[rng.integers(len(sequences))] if sequences and rng.random() < 0.8 else np.empty(0, np.int32)
        stem = stem[: rng.integers(len(stem) + 1)] if rng.random() < 0.7 else stem
        growth = rng.integers(vocabulary, size=max(0, 2 - len(stem), rng.integers(-3, branch)))
        sequences.append(np.concatenate([stem, growth]).astype(np.int32))
    return sequences


def random_samples(rng, count, branch=20):
    """Samples of one to three sequences with scattered loss masks, and a random weight for each trained token."""
    sequences = []
    for token_ids in random_sequences(rng, 3 * count, branch=branch):
        loss_mask = rng.random(len(token_ids)) < rng.choice([0.0, 0.3, 0.9], p=[0.1, 0.45, 0.45])
        loss_mask[0] = False
        sequences.append(TokenSequence(token_ids, loss_mask))
    units = [sequences[3 * index : 3 * index + rng.integers(1, 4)] for index in range(count)]
    weights = [rng.normal(size=sum(s.loss_mask.sum() for s in unit)).astype(np.float32) for unit in units]
    return [TrainingSample(unit, row, np.zeros_like(row)) for unit, row in zip(units, weights, strict=True)]
