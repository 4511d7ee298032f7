"""The hook by which a transformers model hands its attention to rlx, and the arithmetic that all patterns share."""

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "rlx"


@dataclass(frozen=True)
class LayerOptions:
    """These are the settings of one layer's attention."""

    scale: float
    window: int | None = None  # a query sees keys fewer than so many positions back
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], a logit that takes part in the softmax and has no value


class Attend(Protocol):
    """An `Attend` is an attention pattern. One instance serves one forward pass, and each layer calls it in turn."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """The query is [kv heads, heads per kv head, tokens, dim], and key and value are [kv heads, tokens, dim]."""


def attend_masked(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: LayerOptions) -> Tensor:
    """Attends under a [queries, keys] mask. The tensors have the shapes of `Attend`."""
    key, value = (tensor[:, None].expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
    if options.softcap is None and options.sinks is None:
        if query.is_cuda:  # with a stride of 0 between heads, the kernel gives a lone last query the first one's mask
            key, value = key.contiguous(), value.contiguous()
        return scaled_dot_product_attention(query, key, value, visible, scale=options.scale)
    sinks = None if options.sinks is None else options.sinks.view(*query.shape[:2], 1, 1)
    return join_parts([attend_part(query, key, value, bias_of(visible), options)], sinks).to(value.dtype)


def attend_part(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, options: LayerOptions
) -> tuple[Tensor, Tensor]:
    """Attends to some of the keys, and also returns the log of their total weight, for `join_parts`."""
    if fits_cpu_kernel(query, key, value, options) and not torch.is_grad_enabled():  # its log weight has no gradient
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_weight = kernel(query, key, value, attn_mask=bias, scale=options.scale)
        return output, log_weight[..., None]
    # Never in bfloat16: Qwen2's keys have biases so large that rounded scores are off by a tenth.
    scores = query.float() @ key.float().mT * options.scale
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    scores = scores + bias
    peak = scores.detach().amax(-1, keepdim=True)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return (weights.to(value.dtype) @ value) / total, peak + total.log()


def fits_cpu_kernel(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> bool:
    dense = all(part.stride(-1) == 1 for part in (query, key, value))
    return query.is_cpu and dense and key.shape == value.shape and not options.softcap


def join_parts(parts: list[tuple[Tensor, Tensor]], sinks: Tensor | None) -> Tensor:
    """Joins the parts as if their keys were under one softmax. `sinks` must broadcast against the log weights."""
    log_weights = [log_weight for _, log_weight in parts]
    if sinks is not None:
        log_weights.append(sinks.float())
    total = functools.reduce(torch.logaddexp, log_weights)
    outputs = [output * (log_weight - total).exp() for output, log_weight in parts]
    return sum(outputs[1:], outputs[0])


def bias_of(visible: Tensor) -> Tensor:
    """Turns a mask into a bias. It is finite, so that a part of which a query sees nothing gets no weight, not NaN."""
    return (~visible).float() * -1e30


@dataclass(frozen=True)
class _Window:
    """This is a layer's sliding window, which transformers passes on in place of an attention mask."""

    size: int | None


def _mask(local_size: int | None = None, **_: Any) -> _Window:
    """Stands in for a layer's dense mask. Some models state their sliding window nowhere else."""
    return _Window(local_size)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim], as transformers expects."""
    window = None if attention_mask is None else attention_mask.size
    options = LayerOptions(scaling or query.shape[-1] ** -0.5, window, softcap, s_aux)
    dtype = value.dtype  # under autocast, the rotary embedding leaves queries and keys in float32
    with torch.autocast(query.device.type, enabled=False):
        output = attend(query[0].to(dtype).unflatten(0, (key.shape[1], -1)), key[0].to(dtype), value[0], options)
    return output.to(dtype).flatten(0, 1).transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
