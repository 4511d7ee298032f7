"""The load on experts, for any backend: how it is counted, the balancing loss, and the step of a router's bias."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.models.routers import RouterShape
from rlx.policy.routed_nodes import RoutedNodes
from rlx.routes import RouterStats


def sequence_sums(nodes: RoutedNodes, ids: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Return how often each sequence chose each expert, and its summed probability, over this rank's nodes.

    `ids` is [nodes, experts for each token] and `probabilities` [nodes, experts]. The results are [sequences, experts].
    """
    with torch.autocast(ids.device.type, enabled=False):
        chosen = torch.zeros_like(probabilities, dtype=torch.float32).scatter_(1, ids, 1.0)
        return nodes.membership @ chosen, nodes.membership @ probabilities.float()


def balancing_loss(counts: Tensor, probabilities: Tensor, lengths: Tensor, experts_per_token: int) -> Tensor:
    """Return the sum, over sequences and any leading axis of layers, of a loss that is 1 where the load is even.

    The first two arguments are those of `sequence_sums`. Where ranks split the nodes, `counts` must be summed over
    them and `probabilities` must not. Their results then add up to the loss.
    """
    experts = counts.shape[-1]
    return ((counts * probabilities).sum(-1) / lengths.square()).sum() * experts / experts_per_token


def bias_step(counts: Tensor, rate: float) -> Tensor:
    """Return what is added to the biases, from integer counts [..., experts]: `rate` below the mean, `-rate` above."""
    return rate * torch.sign(counts.sum(-1, keepdim=True) - counts.shape[-1] * counts).float()


class RouterTally:
    """A tally adds up what this rank's routers do in a batch. It stays on the device until `stats` is called."""

    def __init__(self, shape: RouterShape, device: torch.device) -> None:
        self._counts = torch.zeros(shape.layers, shape.experts, dtype=torch.int64, device=device)
        self._reported, self._differing, self._conflicts = torch.zeros(3, dtype=torch.int64, device=device)
        self._balance = torch.zeros((), dtype=torch.float32, device=device)

    def add_pass(self, nodes: RoutedNodes) -> None:
        """Call this once for each micro-batch. Under pipeline parallelism, only one stage does."""
        self._conflicts += nodes.conflicts

    def add_layer(self, layer: int, nodes: RoutedNodes, own_ids: Tensor, ids: Tensor) -> None:
        """Call this once for each layer of a micro-batch, and not again when the layer is recomputed."""
        self._counts[layer].index_add_(0, ids.flatten(), nodes.multiplicity.repeat_interleave(ids.shape[1]))
        if ids is not own_ids:
            differs = (own_ids.sort().values != ids.sort().values).any(-1)
            self._reported += nodes.reporters.sum()
            self._differing += (nodes.reporters * differs).sum()

    def add_balance(self, loss: Tensor) -> None:
        """`loss` is this rank's part of the balancing loss, as a mean over the step's sequences, summed over layers."""
        self._balance += loss.detach()

    def stats(self, groups: Iterable[dist.ProcessGroup] = ()) -> RouterStats:
        """Return the sums over these groups of ranks, which are those that split a pass's nodes or its layers."""
        figures = torch.stack([self._reported, self._differing, self._conflicts])
        counts, balance = self._counts.clone(), self._balance.clone()
        for group in groups:
            for tensor in (counts, figures, balance):
                dist.all_reduce(tensor, group=group)
        reported, differing, conflicts = figures.cpu().numpy().tolist()
        return RouterStats(counts.cpu().numpy(), float(balance), reported, differing, conflicts)
