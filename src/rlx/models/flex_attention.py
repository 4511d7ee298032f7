"""Tree attention on a GPU, through FlexAttention. It skips the blocks that a tree hides."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from rlx.models.attention import LayerOptions
from rlx.models.compilation import compiled

BLOCK = 128
SMALLEST_DIM = 16  # of a head, for the kernel
_SHORTEST = 1024


def padded_length(tokens: int) -> int:
    """Rounds up to a power of two, so that the kernel is compiled for only a few lengths. Padding sees only itself."""
    return max(_SHORTEST, 1 << (tokens - 1).bit_length())


class FlexTreeAttention:
    """This is the GPU's `Attend` for the forest with these subtree ends and positions, both [tokens]."""

    def __init__(self, ends: Tensor, positions: Tensor) -> None:
        self._tokens = len(ends)
        length = padded_length(len(ends))
        self._ends = torch.cat([ends, torch.arange(len(ends) + 1, length + 1, device=ends.device)]).int()
        self._positions = pad(positions, (0, length - len(ends))).int()
        self.mask = functools.cache(self._mask)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        inputs = map(self._padded, (query.flatten(0, 1), key, value))
        kernel: Any = compiled(flex_attention, dynamic=False) if query.is_cuda else flex_attention
        output, auxiliary = kernel(
            *inputs,
            _capped(options.softcap),
            self.mask(options.window),
            options.scale,
            enable_gqa=True,
            return_aux=AuxRequest(lse=options.sinks is not None),
        )
        if options.sinks is not None:
            share = torch.sigmoid(auxiliary.lse - options.sinks.float()[:, None])  # of the weight, beside the sink's
            output = (output * share[..., None]).to(value.dtype)
        return output[0, :, : self._tokens].unflatten(0, query.shape[:2])

    def _padded(self, tensor: Tensor) -> Tensor:
        """Turns [heads, tokens, dim] into [1, heads, padded tokens, dim], in the layout that the kernel expects.

        Tokens come first in memory, as in the layers around it, so the output needs no copy.
        """
        by_token = tensor.transpose(0, 1)
        if missing := len(self._ends) - self._tokens:  # `pad` would copy once more in each direction
            by_token = torch.cat([by_token, by_token.new_zeros(missing, *by_token.shape[1:])])
        return by_token.contiguous()[None].transpose(1, 2)

    def _mask(self, window: int | None) -> BlockMask:
        ends, positions = self._ends, self._positions
        reach = ends.new_tensor(window or len(ends))  # a tensor, so that one kernel serves every window

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] - positions[key] < reach)

        # [query blocks, key blocks]: those in which some pair may be visible, and those in which all are.
        starts = torch.arange(0, len(ends), BLOCK, device=ends.device)
        first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
        shallowest, deepest = positions.view(-1, BLOCK).aminmax(dim=1)
        some = (starts <= starts[:, None]) & (starts[:, None] < last_end) & (shallowest[:, None] - deepest < reach)
        every = (
            (starts < starts[:, None])
            & (starts[:, None] + BLOCK <= first_end)
            & (deepest[:, None] - shallowest < reach)
        )
        return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), BLOCK, visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns for each row how many blocks are marked, and their columns before the others."""
    order = blocks.int().argsort(dim=1, descending=True, stable=True)
    return blocks.sum(1).int()[None, None], order.int()[None, None]


@functools.cache
def _capped(softcap: float | None) -> Callable[..., Tensor] | None:
    return (lambda score, *_: (score / softcap).tanh() * softcap) if softcap else None
