"""A loss and its plain gradient, and training ranks that many tests can share."""

import asyncio
from functools import partial

import numpy as np
import torch

from rlx.cluster.nodes import LOOPBACK, Machine, Node
from rlx.cluster.rank import Rank
from rlx.cluster.ranks import RankedPolicy, Ranks
from rlx.config.backends import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.policy.fsdp import FsdpPolicy
from rlx.policy.parameters import local, whole
from rlx.process.link import Child
from rlx.records import Sample, TokenSequence
from tests.support.models import plain_logprobs


def weighted_sum(scores, samples):
    weights = np.concatenate([sample.advantages for sample in samples])
    loss = (torch.cat(scores) * torch.from_numpy(weights).to(scores[0].device)).sum()
    return loss, {"loss": loss.detach()}


def plain_backward(model, samples, temperature=1.0):
    model.zero_grad()
    scores = [
        torch.cat([plain_logprobs(model, s.token_ids, s.loss_mask, temperature) for s in sample.sequences])
        for sample in samples
    ]
    weighted_sum(scores, samples)[0].backward()
    return torch.cat(scores).detach()


def group(prompt, answers):
    sequences = [np.array([*prompt, *answer], np.int32) for answer in answers]
    masks = [np.arange(len(sequence)) >= len(prompt) for sequence in sequences]
    ones = [np.ones(len(answer), np.float32) for answer in answers]
    return [Sample([TokenSequence(*pair)], one, one) for *pair, one in zip(sequences, masks, ones, strict=True)]


class Observed(FsdpPolicy):
    async def step(self, lr):
        """Also gives the whole gradient, and the share of the weights that this rank holds."""
        trained = self._optimizer.parameters
        gradients = {
            name: whole(p.grad, self._device).cpu().clone() for name, p in trained.items() if p.grad is not None
        }
        share = sum(local(p).numel() for p in trained.values()) / sum(p.numel() for p in trained.values())
        return {"norm": await super().step(lr), "gradients": gradients, "share": share}


class World:
    """So many ranks, which are slow to start and can hold any number of policies."""

    def __init__(self, size, device="cpu"):
        self._runner, self._size, self._device = asyncio.Runner(), size, device
        self.run, self._ranks = self._runner.run, Ranks()
        self.run(self._start())

    def policy(self, folder, model=None, optim=None, kind=Observed, **settings):
        model = ModelConfig(name=folder, **{"dtype": "float32", **(model or {})})
        factory = partial(
            kind, PolicyConfig(**settings), model=model, optim=optim or OptimConfig(), seed=0, device=self._device
        )
        return self.run(RankedPolicy.start(self._ranks, factory))

    def close(self):
        self.run(self._ranks.close())
        self._runner.close()

    async def _start(self):
        node = Node(Machine.here(LOOPBACK, list(map(str, range(self._size)))), Child.spawn)

        async def start(rank):
            factory, gpus = partial(Rank, rank, self._size, self._device), [rank] * (self._device == "cuda")
            self._ranks.handles[rank] = await node.start(f"rank {rank}", factory, patience=60, gpus=gpus)

        await asyncio.gather(*map(start, range(self._size)))
        await self._ranks.connect(LOOPBACK)
