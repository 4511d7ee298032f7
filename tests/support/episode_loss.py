"""A loss of the user's whose gradient is wrong if an episode is cut or its entropy is, and its plain computation."""

import torch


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
        for t, row in enumerate(rows):
            entropies.append(torch.distributions.Categorical(logits=row).entropy())
            total = total + float(sample.advantages[t]) * (row[tokens[t]] - row.logsumexp(0)) + entropies[-1]
        total.square().backward()
    return torch.stack(entropies).mean().item()
