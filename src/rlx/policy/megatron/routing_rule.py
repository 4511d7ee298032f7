"""How the routers of the mapped families turn their logits into experts and weights, as they do in transformers."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rlx.config.megatron import BIASED_FAMILIES


@dataclass(frozen=True)
class RoutingRule:
    """This is a family's rule. Logits and scores are [tokens, experts], ids and weights [tokens, experts for each]."""

    experts_per_token: int
    normalizes: bool  # whether a token's weights add up to 1, before the factor
    is_sigmoid: bool = False
    factor: float = 1.0
    groups: int = 1
    groups_per_token: int = 1

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers config."""
        if config.model_type not in BIASED_FAMILIES:
            return cls(config.num_experts_per_tok, getattr(config, "norm_topk_prob", True))
        return cls(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            is_sigmoid=True,
            factor=config.routed_scaling_factor,
            groups=config.n_group,
            groups_per_token=config.topk_group,
        )

    def scores(self, logits: Tensor) -> Tensor:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return wide.sigmoid() if self.is_sigmoid else wide.softmax(-1)

    def choose(self, scores: Tensor, bias: Tensor | None) -> Tensor:
        """Takes the best experts of the best groups, where a group counts by its two best."""
        ranked = scores if bias is None else scores + bias
        if self.groups_per_token < self.groups:
            by_group = ranked.unflatten(1, (self.groups, -1))
            best = by_group.topk(2).values.sum(-1).topk(self.groups_per_token, sorted=False).indices
            is_excluded = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best, False)
            ranked = by_group.masked_fill(is_excluded[..., None], -torch.inf).flatten(1)
        return ranked.topk(self.experts_per_token, sorted=False).indices

    def weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        weights = scores.gather(1, ids)
        if self.normalizes:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.factor
