"""The routers of a pipeline stage: their choice of experts, replay, the balancing loss and the biases."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from rlx.config.megatron import routing_options
from rlx.config.policies import PolicyConfig
from rlx.errors import UserError
from rlx.models.routers import RouterShape, find_routers, router_biases
from rlx.policy.balancing import RouterTally, balancing_loss, bias_step, sequence_sums
from rlx.policy.megatron.routing_rule import RoutingRule
from rlx.policy.routed_nodes import RoutedNodes
from rlx.policy.scoring import PackedMicroBatch
from rlx.records import Batch
from rlx.routes import RouterStats


@dataclass
class _Pass:
    """This is what the routers know of one micro-batch."""

    nodes: RoutedNodes
    tally: RouterTally
    counted: set[int] = field(default_factory=set)  # the layers that have run, and may yet be recomputed
    sequence_counts: dict[int, Tensor] = field(default_factory=dict)  # by layer, summed over the ranks


class StageRouting:
    """This takes over the choice of a stage's routers, and follows them through each batch, as `Routing` does for fsdp.

    Megatron's own routers rank groups of experts otherwise than transformers, and count a shared token only once.
    """

    def __init__(self, policy: PolicyConfig, module: Any, blank: Any, device: torch.device) -> None:
        self._policy, self._device = policy, device
        self.biases: dict[str, Tensor] = {}  # of this stage, in float32, by transformers' names
        self._biases_by_layer: dict[int, Tensor] = {}
        self._shape: RouterShape | None = None  # None for a dense model, and where Megatron's own routers choose
        self._tally: RouterTally | None = None  # during a batch whose routes matter
        self._pass: _Pass | None = None
        self._balance_scale = 0.0  # in such a batch, one over the step's sequences, or 0 without a balancing loss
        self._counts: np.ndarray | int = 0  # since the last step
        routers = list(find_routers(blank))
        if not routers and (keys := policy.keys_that_need_routes):
            raise UserError(
                f"{keys[0]} is for a mixture of experts, and {type(blank).__name__} has no router. Remove it."
            )
        if not routers or routing_options(policy.backend_options):
            return
        config, self._rule = module.config, RoutingRule.of(blank.config)
        self._shape = RouterShape(len(routers), config.num_moe_experts, config.moe_router_topk)
        stored_biases = router_biases(blank)
        for layer in module.decoder.layers:
            if (name := f"model.layers.{layer.layer_number - 1}.mlp.gate") not in routers:
                continue
            number = routers.index(name)
            layer.mlp.router.routing = partial(self._route, number)
            if (bias := f"{name}.e_score_correction_bias") in stored_biases:
                self.biases[bias] = self._biases_by_layer[number] = torch.zeros(config.num_moe_experts, device=device)

    def begin_batch(self, batch: Batch, trains: bool) -> None:
        shape = self._shape if trains or self._policy.router_replay else None
        self._tally = RouterTally(shape, self._device) if shape else None
        balances = trains and self._policy.router_balance_coef
        self._balance_scale = 1 / max(batch.sequences_in_step, 1) if balances else 0.0

    def begin_pass(self, packed: PackedMicroBatch | None) -> None:
        """Call this before each forward pass, with None for a filler."""
        self._pass = None
        if packed is None or self._tally is None or self._shape is None:
            return
        # With experts, the tensor-parallel ranks always split the tokens.
        size = (packed.local.stop - packed.local.start) // self._policy.tensor_parallel
        start = packed.local.start + parallel_state.get_tensor_model_parallel_rank() * size
        local, replay = slice(start, start + size), self._policy.router_replay
        nodes = RoutedNodes(packed.sequences, packed.paths, local, self._shape, self._device, replay=replay)
        self._pass = _Pass(nodes, self._tally)
        if parallel_state.is_pipeline_first_stage():
            self._tally.add_pass(nodes)

    def end_pass(self, output: Tensor) -> None:
        """Call this with the stage's output. Later passes begin before this one is recomputed for its gradient."""
        if self._shape and output.requires_grad:
            output.register_hook(partial(self._return_to, self._pass))

    def end_batch(self, trains: bool) -> RouterStats | None:
        """Only a batch that came to its end counts for the bias."""
        tally, self._tally, self._pass = self._tally, None, None
        if tally is None:
            return None
        stats = tally.stats([_token_group(), parallel_state.get_pipeline_model_parallel_group()])
        if trains:
            self._counts = self._counts + stats.counts
        return stats

    def step(self) -> None:
        """Moves the biases. All ranks call this together."""
        if self._policy.router_bias_rate and isinstance(self._counts, np.ndarray):
            counts = torch.tensor(self._counts, device=self._device)
            dist.all_reduce(counts)  # ranks with the same samples multiply all counts alike, which changes no sign
            steps = bias_step(counts, self._policy.router_bias_rate)
            for layer, bias in self._biases_by_layer.items():
                bias += steps[layer]
        self.discard()

    def discard(self) -> None:
        self._counts, self._tally, self._pass = 0, None, None

    def _return_to(self, earlier: _Pass | None, _gradient: Tensor) -> None:
        self._pass = earlier

    def _route(self, layer: int, logits: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Returns each expert's weight and whether it is chosen, both [tokens, experts], as Megatron's routers do."""
        logits = logits.flatten(0, -2)
        scores = self._rule.scores(logits)
        own_ids = self._rule.choose(scores.detach(), self._biases_by_layer.get(layer))
        current = self._pass
        ids = current.nodes.ids(layer, own_ids) if current else own_ids
        weights = self._rule.weights(scores, ids).to(logits.dtype)
        if current:
            if self._balance_scale:
                loss = self._balancing_loss(current, layer, ids, scores)
                weights = _WithLoss.apply(weights, loss * self._policy.router_balance_coef)
                if layer not in current.counted:
                    current.tally.add_balance(loss)
            if layer not in current.counted:
                current.tally.add_layer(layer, current.nodes, own_ids, ids)
                current.counted.add(layer)
        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)
        return torch.zeros_like(logits).scatter(1, ids, weights), is_chosen

    def _balancing_loss(self, current: _Pass, layer: int, ids: Tensor, scores: Tensor) -> Tensor:
        """Returns this rank's part of one layer's loss."""
        probabilities = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        counts, probabilities = sequence_sums(current.nodes, ids, probabilities)
        if layer not in current.sequence_counts:
            dist.all_reduce(counts, group=_token_group())
            current.sequence_counts[layer] = counts
        loss = balancing_loss(current.sequence_counts[layer], probabilities, current.nodes.lengths, ids.shape[1])
        return self._balance_scale * loss


class _WithLoss(torch.autograd.Function):
    """This passes a tensor on, and adds a loss to its backward pass. Only the last stage has a loss to add it to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


def _token_group() -> dist.ProcessGroup:
    """Returns the ranks that split the tokens of a pass."""
    return parallel_state.get_tensor_and_context_parallel_group()
