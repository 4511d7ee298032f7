"""The output head. For training it works through the vocabulary in tiles, so that no logits outlive their tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from rlx.models.matmul import linear

_TILE_LOGITS = {"cpu": 2**21, "cuda": 2**26}


@dataclass(frozen=True)
class Head:
    layer: nn.Linear
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: Any) -> Self:
        """With what some families do to their logits. `CausalLM` checks the result against the model's own."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(model.get_output_embeddings(), scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor, words: slice = slice(None)) -> Tensor:
        """[rows, hidden] to float32 [rows, words], outside autograd."""
        bias = None if self.layer.bias is None else self.layer.bias[words].to(hidden.dtype)
        logits = linear(hidden, self.layer.weight[words].to(hidden.dtype), bias).float()
        if self.scale != 1:
            logits *= self.scale
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """The log-probability of each row's target, with gradients."""
        return _Logprobs.apply(hidden, self.layer.weight, self.layer.bias, targets, temperature, self)

    def tiles(self, hidden: Tensor, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Each tile's words and logits, the column of each row's target, and whether that lies in this tile."""
        width = max(256, _TILE_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
        for start in range(0, self.layer.out_features, width):
            logits = self.logits(hidden, words := slice(start, start + width))
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            yield words, logits, column[:, None], column == targets - start


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, head: Head
    ) -> Tensor:
        chosen = torch.zeros(len(hidden), device=hidden.device)
        totals = []
        for _, logits, column, inside in head.tiles(hidden, targets):
            logits /= temperature
            chosen += torch.where(inside, logits.gather(1, column)[:, 0], 0.0)
            totals.append(logits.logsumexp(1))
        log_total = torch.stack(totals).logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.head, ctx.temperature = head, temperature
        return chosen - log_total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        factor = gradient[:, None] * (-head.scale / temperature)
        for words, logits, column, inside in head.tiles(hidden, targets):
            slope = 1 - (logits / head.softcap).square() if head.softcap else None
            # d logprob / d logit = (1 at the target - softmax) / temperature
            d_logits = logits.div_(temperature).sub_(log_total[:, None]).exp_()
            d_logits.scatter_add_(1, column, -inside[:, None].float()).mul_(factor)
            d_logits = (d_logits if slope is None else d_logits * slope).to(hidden.dtype)
            d_hidden += linear(d_logits, weight[words].to(hidden.dtype).T)
            if d_weight is not None:
                d_weight[words] = linear(d_logits.T, hidden.T)
            if d_bias is not None:
                d_bias[words] = d_logits.sum(0, dtype=torch.float32)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None
