"""Attention in blocks of queries through torch's flash kernel for the CPU, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Each block is some rows of the queries, and the indices of the keys that any of them can see.
Blocks = Sequence[tuple[slice, Tensor]]
# From a block's rows and columns, what is added to its scores.
BiasOf = Callable[[slice, Tensor], Tensor]


class FusedBlockwiseAttention(torch.autograd.Function):
    """This function keeps the kernel's log weights, so that the backward pass need not attend a second time.

    The query is [kv heads, heads per kv head, tokens, dim], and the key and the value are [kv heads, tokens, dim].
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, bias_of: BiasOf, scale: float
    ) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        # Tokens first, as the next layer keeps it, so that both share one copy.
        output = torch.empty_permuted(query.shape, (2, 0, 1, 3), dtype=value.dtype)
        log_weight = torch.empty(query.shape[:-1])
        for rows, columns in blocks:
            keys, values = (_for_each_head(tensor, columns, query) for tensor in (key, value))
            output[:, :, rows], log_weight[:, :, rows] = kernel(
                query[:, :, rows], keys, values, attn_mask=bias_of(rows, columns), scale=scale
            )
        ctx.save_for_backward(query, key, value, output, log_weight)
        ctx.blocks, ctx.bias_of, ctx.scale = blocks, bias_of, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_weight = ctx.saved_tensors
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        d_query = torch.empty_like(query)
        d_key, d_value = (torch.zeros(tensor.shape) for tensor in (key, value))
        for rows, columns in ctx.blocks:
            keys, values = (_for_each_head(tensor, columns, query) for tensor in (key, value))
            block = gradient[:, :, rows], query[:, :, rows], keys, values, output[:, :, rows], log_weight[:, :, rows]
            bias = ctx.bias_of(rows, columns)
            d_query[:, :, rows], d_keys, d_values = kernel(*block, 0.0, False, attn_mask=bias, scale=ctx.scale)
            d_key.index_add_(1, columns, d_keys.sum(1, dtype=torch.float32))
            d_value.index_add_(1, columns, d_values.sum(1, dtype=torch.float32))
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), None, None, None


def _for_each_head(tensor: Tensor, columns: Tensor, query: Tensor) -> Tensor:
    return tensor.index_select(1, columns)[:, None].expand(-1, query.shape[1], -1, -1)
