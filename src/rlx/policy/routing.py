"""The `policy.router_*` keys for a transformers model: replay, balancing and the figures of load, on one rank."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlx.config.policies import PolicyConfig
from rlx.config.sections import LoraConfig
from rlx.errors import UserError
from rlx.models.base import Model
from rlx.models.forest import Indices
from rlx.models.router_choice import Choice
from rlx.models.routers import find_routers, has_expert_layers, router_biases
from rlx.policy.balancing import RouterTally, balancing_loss, bias_step, sequence_sums
from rlx.policy.routed_nodes import RoutedNodes
from rlx.policy.sharding import Sharding
from rlx.records import Batch, TokenSequence, TrainingSample, required
from rlx.routes import RouterStats

log = logging.getLogger(__name__)

_CHECKED_TOKENS = 4  # for each rank that splits a pass


def freeze_routers(module: Any, lora: LoraConfig) -> None:
    """Call this after any adapters are added, and before the module is sharded.

    Without targets, peft adapts the routers of some families. Those adapters stay as they begin, without effect.
    """
    routers = find_routers(module)
    if has_expert_layers(module) and not routers:
        log.warning("rlx finds no router in %s, so policy.freeze_router has no effect.", type(module).__name__)
    for name, router in routers.items():
        if lora.targets and _adapters(dict(router.named_parameters())):
            raise UserError(
                f"policy.freeze_router=true, and model.lora.targets adapts the router {name}. Remove the key or that "
                "target."
            )
        router.requires_grad_(False)


def router_state(module: Any, has_adapters: bool) -> dict[str, Tensor]:
    """Return what a checkpoint holds of the routers even if they are frozen, which a resume may change."""
    weights = {
        name: parameter.detach()
        for prefix, router in find_routers(module).items()
        for name, parameter in router.named_parameters(prefix)
    }
    return _adapters(weights) if has_adapters else weights | router_biases(module)


def _adapters(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in parameters.items() if "lora_" in name}


class Routing:
    """This follows the routers through a trained model's batches, and takes over their choice under replay."""

    def __init__(self, config: PolicyConfig, model: Model, sharding: Sharding | None) -> None:
        self._config, self._model, self._is_sharded = config, model, sharding is not None
        self._context = sharding.context if sharding else None
        routers = model.routers.modules.values()
        self._copies = max(map(sharding.ranks_that_add_up, routers), default=1) if sharding else 1
        self._tally: RouterTally | None = None  # during a batch whose routes matter
        self._balance_scale = 0.0  # in such a batch, one over the step's sequences, or 0 without a balancing loss
        self._losses: list[Tensor] = []  # of the passes since the last backward pass
        self._counts: np.ndarray | int = 0  # since the last step
        self._biases: list[Tensor] = []  # by layer, if they are updated

    def check(self, run: Callable[[TrainingSample], object]) -> None:
        """`run` scores a sample. A model whose routers cannot be followed still trains, unless a key needs them."""
        routers, config = self._model.routers, self._config
        if not config.keys_that_need_routes and not has_expert_layers(self._model.module):
            return
        ranks = config.context_parallel
        length = _CHECKED_TOKENS * ranks * config.tensor_parallel
        token_ids = np.arange(length + 1, dtype=np.int32) % self._model.module.config.get_text_config().vocab_size
        sample = TrainingSample([TokenSequence(token_ids, np.arange(length + 1) == length)])
        routers.check(lambda: run(sample), tokens=length // ranks)
        for key in config.keys_that_need_routes:
            routers.require(key)
        if routers.problem:
            log.warning("%s gets no metrics of load: %s.", type(self._model.module).__name__, routers.problem)
        if config.router_bias_rate:
            shape, self._biases = required(routers.shape), list(router_biases(self._model.module).values())
            if [bias.shape for bias in self._biases] != [(shape.experts,)] * shape.layers:
                raise UserError(
                    f"policy.router_bias_rate moves a bias that the routers of {type(self._model.module).__name__} "
                    "do not keep in a buffer. Remove it. policy.router_balance_coef evens the load without a bias."
                )

    def begin_batch(self, batch: Batch, trains: bool) -> None:
        shape = self._model.routers.shape
        is_followed = shape is not None and (trains or self._config.router_replay)
        self._tally = RouterTally(required(shape), self._model.device) if is_followed else None
        self._losses = []
        balances = trains and self._config.router_balance_coef
        self._balance_scale = 1 / max(batch.sequences_in_step, 1) if balances else 0.0

    @contextmanager
    def over(self, sequences: Sequence[TokenSequence], paths: Sequence[Indices], local: slice) -> Iterator[None]:
        """This is the context for one forward pass. The arguments are those of `RoutedNodes`."""
        if (tally := self._tally) is None:
            yield
            return
        shape = required(self._model.routers.shape)
        nodes = RoutedNodes(sequences, paths, local, shape, self._model.device, replay=self._config.router_replay)
        tally.add_pass(nodes)
        sums: list[tuple[Tensor, Tensor]] = []
        is_recomputed = False

        def hook(layer: int, choice: Choice) -> Tensor:
            ids = nodes.ids(layer, choice.own_ids)
            # A recomputation must repeat all that autograd has recorded, and so the sums too.
            layer_sums = [sequence_sums(nodes, ids, choice.probabilities())] if self._balance_scale else []
            if not is_recomputed:
                tally.add_layer(layer, nodes, choice.own_ids, ids)
                sums.extend(layer_sums)
            return ids

        with self._model.routers.hooked(hook):
            yield
        is_recomputed = True
        if sums:
            counts, probabilities = map(torch.stack, zip(*sums, strict=True))
            sums.clear()  # the graph holds the hook, which must not hold the graph
            if self._context:
                dist.all_reduce(counts, group=self._context.group)
            loss = self._balance_scale * balancing_loss(counts, probabilities, nodes.lengths, shape.experts_per_token)
            tally.add_balance(loss)
            if not loss.requires_grad and torch.is_grad_enabled():
                raise UserError(
                    "policy.router_balance_coef can train nothing, since no trained weight comes before a router. "
                    "Remove it, or add to model.lora.targets."
                )
            self._losses.append(loss * self._config.router_balance_coef / self._copies)

    def take_losses(self) -> list[Tensor]:
        """Return the terms that the passes since the last call add to the loss."""
        losses, self._losses = self._losses, []
        return losses

    def end_batch(self, trains: bool) -> RouterStats | None:
        """Only a batch that came to its end counts for the bias."""
        if self._tally is None:
            return None
        stats = self._tally.stats([self._context.group] if self._context else [])
        self._tally = None
        if trains:
            self._counts = self._counts + stats.counts
        return stats

    def step(self) -> None:
        """Move the biases. All ranks call this together."""
        if self._biases and isinstance(self._counts, np.ndarray):
            counts = torch.from_numpy(self._counts)
            if self._is_sharded:
                dist.all_reduce(counts)  # ranks with the same samples multiply all counts alike, which changes no sign
            for bias, step in zip(self._biases, bias_step(counts, self._config.router_bias_rate), strict=True):
                bias += step.to(bias.device)
        self.discard()

    def discard(self) -> None:
        self._counts, self._losses, self._tally = 0, [], None
