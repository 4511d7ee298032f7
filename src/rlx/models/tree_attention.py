"""Attention over a forest: each token sees its ancestors and itself.

A GPU uses FlexAttention. Elsewhere queries are taken a block at a time, with only the keys that some query of the block
can see. No mask spans the batch, and the backward pass goes through the blocks again, so memory is linear.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlx.cpu.attention import FusedBlockwiseAttention
from rlx.models.attention import LayerOptions, attend_masked, bias_of, fits_cpu_kernel
from rlx.models.flex_attention import BLOCK, SMALLEST_DIM, FlexTreeAttention
from rlx.models.forest import Forest

_BLOCK = {"cpu": 128, "cuda": 1024}


class TreeAttention:
    """This is the `Attend` for the forest with these subtree ends and positions, both [tokens]."""

    def __init__(self, ends: Tensor, positions: Tensor, block: int | None = None) -> None:
        self._ends, self._positions = ends, positions
        self._nodes = torch.arange(len(ends), device=ends.device)
        self._block = block or _BLOCK[ends.device.type]
        self._flex = FlexTreeAttention(ends, positions) if ends.is_cuda and not block else None

    @functools.cached_property
    def blocks(self) -> list[tuple[slice, Tensor]]:
        queries = [slice(start, start + self._block) for start in range(0, len(self._ends), self._block)]
        return [(rows, (self._ends[: rows.stop] > rows.start).nonzero()[:, 0]) for rows in queries]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        # The probe at a model's start is too short to be worth compiling for.
        if self._flex and len(self._ends) > BLOCK and min(key.shape[-1], value.shape[-1]) >= SMALLEST_DIM:
            return self._flex(query, key, value, options)
        if fits_cpu_kernel(query, key, value, options) and options.sinks is None:
            bias = functools.partial(self._bias, window=options.window)
            return FusedBlockwiseAttention.apply(query, key, value, self.blocks, bias, options.scale)
        return _Blockwise.apply(query, key, value, options.sinks, self, options)

    def visible(self, rows: slice, columns: Tensor, window: int | None) -> Tensor:
        nodes = self._nodes[rows, None]
        visible = (columns <= nodes) & (nodes < self._ends[columns])
        if window:
            visible &= self._positions[rows, None] - self._positions[columns] < window
        return visible

    def _bias(self, rows: slice, columns: Tensor, window: int | None) -> Tensor:
        return bias_of(self.visible(rows, columns, window))


def forest_inputs(forest: Forest, device: torch.device) -> tuple[Tensor, Tensor, TreeAttention]:
    """Returns a forest's token ids, positions and attention on the device."""
    token_ids, positions, ends = (
        torch.tensor(array, device=device) for array in (forest.token_ids, forest.positions, forest.ends)
    )
    return token_ids, positions, TreeAttention(ends, positions)


class _Blockwise(torch.autograd.Function):
    """This autograd function attends a block of queries at a time, and recomputes each in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tree: TreeAttention,
        options: LayerOptions,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.tree, ctx.options = tree, options
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        for rows, columns in tree.blocks:
            inputs = query[:, :, rows], key.index_select(1, columns), value.index_select(1, columns)
            output[:, :, rows] = attend_masked(*inputs, tree.visible(rows, columns, options.window), options)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key, d_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        d_sinks = None if sinks is None else torch.zeros_like(sinks)
        extra = [] if sinks is None else [sinks.detach().requires_grad_()]
        options = replace(ctx.options, sinks=extra[0]) if extra else ctx.options
        for rows, columns in ctx.tree.blocks:
            block = query[:, :, rows], key.index_select(1, columns), value.index_select(1, columns)
            queries, keys, values = (tensor.detach().requires_grad_() for tensor in block)
            with torch.enable_grad():
                output = attend_masked(queries, keys, values, ctx.tree.visible(rows, columns, options.window), options)
            parts = torch.autograd.grad(output, [queries, keys, values, *extra], gradient[:, :, rows])
            d_query[:, :, rows] = parts[0]
            d_key.index_add_(1, columns, parts[1].float())
            d_value.index_add_(1, columns, parts[2].float())
            if d_sinks is not None:
                d_sinks += parts[3]
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), d_sinks, None, None
