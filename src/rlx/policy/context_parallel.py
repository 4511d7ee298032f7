"""Context parallelism: each rank takes a shard of a forest's tokens, and for attention a share of the heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from rlx.models.attention import Attend, LayerOptions
from rlx.models.recurrent.operations import Convolution, Recurrence, Scan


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

    def around_recurrence(self, recurrence: Recurrence) -> Recurrence:
        """Turn a `Recurrence` for all of the forest into one for this rank's shard."""
        return _RecurrenceByHeads(recurrence, self.group)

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


@dataclass(frozen=True)
class _RecurrenceByHeads:
    """In this `Recurrence`, a rank takes all the tokens, and a share of the channels or of the heads."""

    recurrence: Recurrence
    group: dist.ProcessGroup

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        local = convolution.of_channels(self._share(inputs))
        return self._by_tokens(self.recurrence.convolve(local, self._by_heads(inputs)))

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        local = scan.of_heads(self._share(inputs[0]))
        return self._by_tokens(self.recurrence.scan(local, list(map(self._by_heads, inputs))))

    def _share(self, tensor: Tensor) -> Tensor:
        return torch.arange(tensor.shape[1], device=tensor.device).chunk(self.group.size())[self.group.rank()]

    def _by_heads(self, tensor: Tensor) -> Tensor:
        """Turn [local tokens, heads, ...] into [all tokens, local heads, ...]."""
        size = self.group.size()
        if tensor.shape[1] % size:  # Mamba-2's heads share B and C in groups, which may be too few to go round
            tensor = tensor.repeat_interleave(size // math.gcd(tensor.shape[1], size), 1)
        return _Exchange.apply(tensor.unflatten(1, (size, -1)).transpose(0, 1), self.group).flatten(0, 1)

    def _by_tokens(self, tensor: Tensor) -> Tensor:
        return _Exchange.apply(tensor.unflatten(0, (self.group.size(), -1)), self.group).transpose(0, 1).flatten(1, 2)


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
