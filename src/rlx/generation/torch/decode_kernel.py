"""A decode step's attention in Triton, which reads only the tokens that each completion has.

A long context is split over several programs, as in Flash-Decoding, so that a step's last few completions fill the GPU.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlx.models.attention import LayerOptions

_SMALLEST_SIDE = 16  # of a matrix product in Triton
_BLOCK_BYTES = 2**13  # of keys in one turn of the loop, so that any head size fits in shared memory
_SPLIT_TOKENS = 512  # the fewest that are worth a program of their own
_MAX_SPLITS = 16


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
    key_width, value_width = _padded(key_dim), _padded(value_dim)
    block = _BLOCK_BYTES // (max(key_width, value_width) * key.element_size())
    prompt_room, completion_room = prompt_cache[0].shape[2], completion_cache[0].shape[2]
    # The grid is part of a CUDA graph, so it is sized for the longest context that the caches can hold.
    splits = min(triton.cdiv(prompt_room + completion_room, _SPLIT_TOKENS), _MAX_SPLITS)
    parts = value.new_empty(rows, kv_heads, repeats, splits, value_dim, dtype=torch.float32)
    log_weights = parts.new_empty(rows, kv_heads, repeats, splits)
    output = value.new_empty(rows, kv_heads, repeats, value_dim)
    shared = {
        "WINDOW": options.window or 0,
        "SPLIT_TOKENS": _SPLIT_TOKENS,
        "MAX_SPLITS": _MAX_SPLITS,
        "VALUE_DIM": value_dim,
        "VALUE_WIDTH": value_width,
    }
    _attend_split[rows, kv_heads, splits](
        *(query, key, value, parts, log_weights, *prompt_cache, *completion_cache),
        *(positions, offsets, prompt_slots, options.sinks),
        *(*query.stride()[:3], *key.stride()[:2], *value.stride()[:2]),
        *(prompt_room, completion_room, options.scale),
        SOFTCAP=float(options.softcap or 0),
        REPEATS=repeats,
        HEADS=_padded(repeats),
        KEY_DIM=key_dim,
        KEY_WIDTH=key_width,
        BLOCK=min(max(block, _SMALLEST_SIDE), 64),
        **shared,
        num_warps=2,
        num_stages=3,
    )
    _join_splits[rows, kv_heads * repeats](parts, log_weights, output, positions, splits, **shared, num_warps=1)
    return output.permute(1, 2, 0, 3)


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), _SMALLEST_SIDE)


@triton.jit(do_not_specialize=["prompt_room", "completion_room"])  # type: ignore[untyped-decorator]
def _attend_split(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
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
    SPLIT_TOKENS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    REPEATS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program serves one split of one key-value head of one row, with a running softmax in float32."""
    row, head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    position, offset = tl.load(positions + row).to(tl.int32), tl.load(offsets + row).to(tl.int32)
    split, splits = tl.program_id(2), tl.num_programs(2)
    oldest, split_tokens = _splitting(position, WINDOW, SPLIT_TOKENS, MAX_SPLITS)
    split_start = oldest + split * split_tokens
    split_end = tl.minimum(split_start + split_tokens, position)
    if split > 0 and split_start >= position:
        return

    repeats, key_dims, value_dims = tl.arange(0, HEADS), tl.arange(0, KEY_WIDTH), tl.arange(0, VALUE_WIDTH)
    is_head, in_key, in_value = repeats < REPEATS, key_dims < KEY_DIM, value_dims < VALUE_DIM

    query += head * query_head_stride + row * query_row_stride + repeats[:, None] * query_repeat_stride
    queries = tl.load(query + key_dims[None, :], is_head[:, None] & in_key[None, :], 0.0)
    new_key = tl.load(key + head * key_head_stride + row * key_row_stride + key_dims, in_key, 0.0)
    new_value = tl.load(value + head * value_head_stride + row * value_row_stride + value_dims, in_value, 0.0)

    # The first split begins with the new token itself. In the others, a peak of minus infinity gives that no weight.
    peak = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, SOFTCAP)
    peak = tl.where(split == 0, peak, float("-inf"))
    total = tl.full([HEADS], 1.0, tl.float32)
    mixed = tl.zeros([HEADS, VALUE_WIDTH], tl.float32) + new_value.to(tl.float32)[None, :]

    prompt_length = position - offset
    prompt_start = (tl.load(prompt_slots + row) * kv_heads + head) * prompt_room
    completion_start = (row * kv_heads + head) * completion_room
    for part in tl.static_range(2):
        if part == 0:
            keys, values = prompt_keys + prompt_start * KEY_DIM, prompt_values + prompt_start * VALUE_DIM
            first, end = split_start, tl.minimum(split_end, prompt_length)
        else:
            keys, values = (
                completion_keys + completion_start * KEY_DIM,
                completion_values + completion_start * VALUE_DIM,
            )
            first, end = tl.maximum(split_start - prompt_length, 0), split_end - prompt_length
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

    if split == 0:
        if sinks is not None:
            total += tl.exp(tl.load(sinks + head * REPEATS + repeats, is_head, 0.0).to(tl.float32) - peak)
        slot = completion_start + offset
        tl.store(completion_keys + slot * KEY_DIM + key_dims, new_key, in_key & (position > 0))
        tl.store(completion_values + slot * VALUE_DIM + value_dims, new_value, in_value & (position > 0))
    places = ((row * kv_heads + head) * REPEATS + repeats) * splits + split
    tl.store(log_weights + places, peak + tl.log(total), is_head)
    parts += places[:, None] * VALUE_DIM + value_dims[None, :]
    tl.store(parts, mixed / total[:, None], is_head[:, None] & in_value[None, :])


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def _join_splits(
    parts: tl.tensor,
    log_weights: tl.tensor,
    output: tl.tensor,
    positions: tl.tensor,
    splits: tl.tensor,
    WINDOW: tl.constexpr,
    SPLIT_TOKENS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """One program joins the splits of one query head of one row, as if their keys were under one softmax."""
    row = tl.program_id(0).to(tl.int64)
    head = row * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + row).to(tl.int32)
    oldest, split_tokens = _splitting(position, WINDOW, SPLIT_TOKENS, MAX_SPLITS)
    split, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_WIDTH)
    is_used, in_value = (split == 0) | (oldest + split * split_tokens < position), dims < VALUE_DIM

    places = head * splits + split
    log_weight = tl.load(log_weights + places, is_used, float("-inf"))
    weights = tl.exp(log_weight - tl.max(log_weight))
    values = tl.load(parts + places[:, None] * VALUE_DIM + dims[None, :], is_used[:, None] & in_value[None, :], 0.0)
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * VALUE_DIM + dims, joined.to(output.dtype.element_ty), in_value)


@triton.jit  # type: ignore[untyped-decorator]
def _splitting(
    position: tl.tensor, WINDOW: tl.constexpr, SPLIT_TOKENS: tl.constexpr, MAX_SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the oldest position that a row sees, and the tokens in each of its splits. No other row matters."""
    oldest = position * 0
    if WINDOW > 0:
        oldest = tl.maximum(position - WINDOW + 1, 0)
    return oldest, tl.maximum(tl.cdiv(position - oldest, MAX_SPLITS), SPLIT_TOKENS)


@triton.jit  # type: ignore[untyped-decorator]
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh, which Triton's language lacks
    return scores
