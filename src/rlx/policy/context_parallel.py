"""Context parallelism: each rank takes a shard of a forest's tokens, and for attention a share of the heads."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from rlx.models.attention import Attend, LayerOptions


@dataclass(frozen=True)
class ContextParallel:
    """This is a rank's part in context parallelism, which trades tokens for heads as DeepSpeed-Ulysses does."""

    group: dist.ProcessGroup

    def shard(self, tokens: int) -> slice:
        """Returns this rank's slice of a number of tokens that the ranks divide."""
        length = tokens // self.group.size()
        return slice(self.group.rank() * length, (self.group.rank() + 1) * length)

    def around(self, attend: Attend) -> Attend:
        """Turns an `Attend` for all of the forest into one for this rank's shard."""
        return partial(self._attend, attend)

    def join(self, scores: Tensor, is_local: Tensor) -> Tensor:
        """Returns all ranks' scores. This rank has those that `is_local` marks, and only they carry a gradient here."""
        is_local = is_local.view(-1, *[1] * (scores.ndim - 1))
        local = scores.new_zeros(len(is_local), *scores.shape[1:]).masked_scatter(is_local, scores)
        total = local.detach().clone()
        dist.all_reduce(total, group=self.group)
        return torch.where(is_local, local, total)

    def _attend(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        size = self.group.size()
        kv_heads, per_kv = query.shape[:2]
        # With too few key-value heads to go round, repeat them as far as their queries divide, and add empty ones.
        repeats = math.gcd(per_kv, size // math.gcd(kv_heads, size))
        heads = kv_heads * repeats
        padding = -heads % size

        def by_heads(tensor: Tensor) -> Tensor:
            """Turns [heads, ..., local tokens, dim] into [local heads, ..., all tokens, dim]."""
            padded = pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, padding))
            return _Exchange.apply(padded.unflatten(0, (size, -1)), self.group).movedim(0, -3).flatten(-3, -2)

        if options.sinks is not None:
            sinks = pad(options.sinks.view(heads, -1), (0, 0, 0, padding))
            options = replace(options, sinks=sinks.chunk(size)[self.group.rank()].flatten())
        key, value = (by_heads(tensor.repeat_interleave(repeats, 0)) for tensor in (key, value))
        output = attend(by_heads(query.reshape(heads, -1, *query.shape[2:])), key, value, options)
        output = _Exchange.apply(output.unflatten(-2, (size, -1)).movedim(-3, 0), self.group)
        return output.flatten(0, 1)[:heads].reshape(kv_heads, per_kv, *output.shape[-2:])


class _Exchange(torch.autograd.Function):
    """This autograd function is an all-to-all: row i of rank j becomes row j of rank i, which is its own inverse."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        rows = rows.contiguous()
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, ctx.group), None
