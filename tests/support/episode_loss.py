"""A loss of the user's whose gradient is wrong if an episode is cut or its entropy is, and its plain computation."""

from dataclasses import replace

import numpy as np
import torch

from rlx.records import KeptSets
from tests.support.models import VOCABULARY


def with_kept_sets(rng, sample):
    """Each set holds its token and up to 11 others."""
    tokens = np.concatenate([sequence.token_ids[sequence.loss_mask] for sequence in sample.sequences])
    sets = [np.union1d(rng.integers(len(VOCABULARY), size=rng.integers(12)), [token]) for token in tokens]
    return replace(
        sample, kept_sets=KeptSets(np.int32([id for ids in sets for id in ids]), np.int32(list(map(len, sets))))
    )


def episode_loss(inputs):
    terms = inputs.advantages * inputs.logprobs + inputs.entropy
    totals = terms.new_zeros(int(inputs.sequence_index.max()) + 1).index_add(0, inputs.sequence_index, terms)
    return terms * totals[inputs.sequence_index], {"entropy": inputs.entropy}


def plain_episode_backward(model, samples, temperature):
    """Returns the mean entropy."""
    model.zero_grad()
    entropies = []
    for sample in samples:
        rows, tokens = [], []
        for sequence in sample.sequences:
            ids, mask = torch.tensor(sequence.token_ids).long(), torch.tensor(sequence.loss_mask)
            rows += model(ids[None]).logits[0, :-1][mask[1:]] / temperature
            tokens += ids[mask].tolist()
        total = torch.zeros((), requires_grad=True)
        kept = sample.kept_sets.tolist() if sample.kept_sets else [slice(None)] * len(rows)
        for t, row in enumerate(rows):
            entropies.append(torch.distributions.Categorical(logits=row).entropy())
            total = total + float(sample.advantages[t]) * (row[tokens[t]] - row[kept[t]].logsumexp(0)) + entropies[-1]
        total.square().backward()
    return torch.stack(entropies).mean().item()
