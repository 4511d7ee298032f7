"""A decode step's attention as one Triton kernel, which reads only the tokens that each completion has."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlx.models.attention import LayerOptions

_SMALLEST_SIDE = 16  # of a matrix product in Triton
_BLOCK_BYTES = 2**14  # of keys in one turn of the loop, so that any head size fits in shared memory


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prompt_cache: Sequence[Tensor],
    completion_cache: Sequence[Tensor],
    positions: Tensor,
    offsets: Tensor,
    prompt_slots: Tensor,
    options: LayerOptions,
) -> Tensor:
    """Attends one new token for each row, with the shapes of `Attend`, and stores its key and value at its offset.

    Each cache is keys and values of [slots, kv heads, tokens, dim], contiguous. Row i has slot i of the completions'. A
    row at position 0 is padding, and touches neither cache.
    """
    kv_heads, repeats, rows, key_dim = query.shape
    value_dim = value.shape[-1]
    query, key, value = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    output = torch.empty(rows, kv_heads, repeats, value_dim, dtype=value.dtype, device=value.device)
    key_width, value_width = _padded(key_dim), _padded(value_dim)
    block = _BLOCK_BYTES // (max(key_width, value_width) * key.element_size())
    _decode_attention[rows, kv_heads](
        *(query, key, value, output, *prompt_cache, *completion_cache, positions, offsets, prompt_slots, options.sinks),
        *(*query.stride()[:3], *key.stride()[:2], *value.stride()[:2]),
        *(prompt_cache[0].shape[2], completion_cache[0].shape[2], options.scale),
        WINDOW=options.window or 0,
        SOFTCAP=float(options.softcap or 0),
        REPEATS=repeats,
        HEADS=_padded(repeats),
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        BLOCK=min(max(block, _SMALLEST_SIDE), 64),
        num_warps=4,
        num_stages=2,
    )
    return output.permute(1, 2, 0, 3)


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_SIDE)


@triton.jit(do_not_specialize=["prompt_room", "completion_room"])  # type: ignore[untyped-decorator]
def _decode_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    completion_keys: tl.tensor,
    completion_values: tl.tensor,
    positions: tl.tensor,
    offsets: tl.tensor,
    prompt_slots: tl.tensor,
    sinks: tl.tensor,
    query_head_stride: tl.tensor,
    query_repeat_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    prompt_room: tl.tensor,
    completion_room: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    REPEATS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves the query heads of one key-value head of one row, with a running softmax in float32."""
    row, head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    position, offset = tl.load(positions + row).to(tl.int32), tl.load(offsets + row).to(tl.int32)
    repeats, key_dims, value_dims = tl.arange(0, HEADS), tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    is_head, in_key, in_value = repeats < REPEATS, key_dims < KEY_DIM, value_dims < VALUE_DIM

    query += head * query_head_stride + row * query_row_stride + repeats[:, None] * query_repeat_stride
    queries = tl.load(query + key_dims[None, :], is_head[:, None] & in_key[None, :], 0.0)
    new_key = tl.load(key + head * key_head_stride + row * key_row_stride + key_dims, in_key, 0.0)
    new_value = tl.load(value + head * value_head_stride + row * value_row_stride + value_dims, in_value, 0.0)

    # The softmax begins with the new token itself, so its peak is finite from the start.
    peak = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
    total = tl.full([HEADS], 1.0, tl.float32)
    mixed = tl.zeros([HEADS, VALUE_WIDTH], tl.float32) + new_value.to(tl.float32)[None, :]

    prompt_length = position - offset
    oldest = position * 0
    if WINDOW > 0:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    prompt_start = (tl.load(prompt_slots + row) * kv_heads + head) * prompt_room
    completion_start = (row * kv_heads + head) * completion_room
    for part in tl.static_range(2):
        if part == 0:
            keys, values = prompt_keys + prompt_start * KEY_DIM, prompt_values + prompt_start * VALUE_DIM
            first, end = oldest, prompt_length
        else:
            keys, values = (
                completion_keys + completion_start * KEY_DIM,
                completion_values + completion_start * VALUE_DIM,
            )
            first, end = tl.maximum(oldest - prompt_length, 0), offset
        for start in range(first, end, BLOCK):
            tokens = (start + tl.arange(0, BLOCK))[:, None]
            key_block = tl.load(keys + tokens * KEY_DIM + key_dims[None, :], (tokens < end) & in_key[None, :], 0.0)
            scores = _capped(tl.dot(queries, tl.trans(key_block), input_precision="ieee") * scale, SOFTCAP)
            scores = tl.where((start + tl.arange(0, BLOCK) < end)[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            block = tl.load(values + tokens * VALUE_DIM + value_dims[None, :], (tokens < end) & in_value[None, :], 0.0)
            mixed = mixed * decay[:, None] + tl.dot(weights.to(block.dtype), block, input_precision="ieee")
            total, peak = total * decay + tl.sum(weights, 1), new_peak

    if sinks is not None:
        total += tl.exp(tl.load(sinks + head * REPEATS + repeats, is_head, 0.0).to(tl.float32) - peak)
    output += ((row * kv_heads + head) * REPEATS + repeats[:, None]) * VALUE_DIM + value_dims[None, :]
    tl.store(output, (mixed / total[:, None]).to(new_value.dtype), is_head[:, None] & in_value[None, :])
    tl.store(completion_keys + (completion_start + offset) * KEY_DIM + key_dims, new_key, in_key & (position > 0))
    tl.store(
        completion_values + (completion_start + offset) * VALUE_DIM + value_dims, new_value, in_value & (position > 0)
    )


@triton.jit  # type: ignore[untyped-decorator]
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh, which Triton's language lacks
    return scores
