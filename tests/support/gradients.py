"""Holds the gradient of a whole run's last optimizer step to a replay with transformers and torch alone."""

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.models import gradient, load_plain, relative_error
from tests.support.policies import first_moment
from tests.support.runs import read_jsonl

TEMPERATURE, MINIBATCHES, PASSES = 0.7, 2, 2
# One step, in which the groups of odd rows have equal rewards. With beta1 = 0, a checkpoint holds the last gradient.
OBSERVED = [
    *("run.steps=1", "run.save_tokens=true", "data.shuffle=false", "algorithm.prompts_per_step=4"),
    *("env.reward=tests.support.rewards.only_even_rows", "policy.micro_batch_tokens=40"),
    *("optim.beta1=0", "optim.max_grad_norm=null", "optim.lr=5e-3", "optim.eps=1e-2"),
    *(f"generation.temperature={TEMPERATURE}", f"algorithm.minibatches={MINIBATCHES}", f"algorithm.passes={PASSES}"),
]


def group_normalized(rewards):
    return [(reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) for reward in rewards]


def clipped(episode, t):
    ratio = (episode.logprobs[t] - episode.old[t]).exp()
    return max(-episode.advantage * ratio, -episode.advantage * ratio.clamp(0.8, 1.2))


def k3(episode, t):
    gap = episode.reference[t] - episode.full[t]
    return ((gap.exp() - 1 - gap) * (episode.full[t] - episode.full[t].item()).exp()).clamp(max=10)


@dataclass(frozen=True)
class Objective:
    token_loss: Callable = clipped  # from an episode and the index of a token in it
    advantages: Callable = group_normalized  # from the rewards of a group
    sequence_mean: bool = False


def scored(model, line):
    """`logprobs` are over the sampler's kept sets if the line has any, and `full` over the whole vocabulary."""
    rows, tokens = [], []
    for sequence in line["sequences"]:
        ids, mask = torch.tensor(sequence["token_ids"]), torch.tensor(sequence["loss_mask"]).bool()
        rows += model(ids[None]).logits[0, :-1][mask[1:]] / TEMPERATURE
        tokens += ids[mask].tolist()
    kept_sets = line.get("kept_sets") or [slice(None)] * len(rows)
    places = list(zip(rows, tokens, kept_sets, strict=True))
    return SimpleNamespace(
        logprobs=torch.stack([row[token] - row[kept].logsumexp(0) for row, token, kept in places]),
        full=torch.stack([row.log_softmax(0)[token] for row, token, _ in places]),
        entropy=torch.distributions.Categorical(logits=torch.stack(rows)).entropy(),
    )


def replay(folder, objective):
    """Returns the relative error of the gradient of ./run, and the episodes as each optimizer step saw them."""
    lines, model = read_jsonl("run/rollouts/step_1.jsonl"), load_plain(folder)
    groups = [[line["reward"] for line in group] for _, group in itertools.groupby(lines, lambda x: x["group_id"])]
    assert {len(set(rewards)) == 1 for rewards in groups[len(groups) // 2 :]} == {True, False}
    advantages = [advantage for rewards in groups for advantage in objective.advantages(rewards)]
    with torch.no_grad():
        start = [scored(model, line) for line in lines]

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.0, 0.999), eps=1e-2, weight_decay=0)
    episodes = []
    for indices in np.array_split(range(len(lines)), MINIBATCHES) * PASSES:
        losses = []
        for index in indices:
            episode = scored(model, lines[index])
            episode.line, episode.advantage = lines[index], advantages[index]
            episode.old, episode.reference = start[index].logprobs, start[index].full
            losses.append(torch.stack([objective.token_loss(episode, t) for t in range(len(episode.old))]))
            episodes.append(episode)
        optimizer.zero_grad()
        torch.cat([row.mean()[None] if objective.sequence_mean else row for row in losses]).mean().backward()
        # With the built-in surrogate alone, a minibatch whose advantages are all 0 takes no step.
        if objective.token_loss is not clipped or any(advantages[index] for index in indices):
            optimizer.step()
    assert max((episode.logprobs - episode.old).abs().max() for episode in episodes) > 0.05
    return relative_error(first_moment("run/checkpoints/step_1/policy", model), gradient(model)), episodes
