"""Stand-ins for the compiled kernels of Mamba-2 and gated delta layers. They take one token at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import normalize, silu, softplus

from .kernels import kernel


def _tokens(starts):
    """Yield (row in the batch, token)."""
    for row, (first, end) in enumerate(itertools.pairwise(starts.tolist())):
        for token in range(first, end):
            yield row, token


def _for_each_head(groups, heads):
    return groups.float().repeat_interleave(heads // len(groups), 0)


@kernel
def causal_conv1d_update_cpu_vec(x, states, weight, bias, activation, slots, _starts, _pad):
    """`x` is [row, channel], and `states` [slot, channel, token]."""
    slots = slots.flatten()
    window = torch.cat([states[slots], x[..., None].to(states.dtype)], -1)
    states[slots] = window[..., 1:]
    out = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(out) if activation else out).to(x.dtype)


def _mamba_step(state, x, dt, decay, b, c):
    """`state` is [head, channel, state], and `dt` and `decay` broadcast to it."""
    b, c = (_for_each_head(each, len(state))[:, None] for each in (b, c))
    state.copy_(state * (dt * decay).exp() + dt * x[..., None] * b)
    return (state * c).sum(-1)


@kernel
def mamba_chunk_scan_fwd_cpu(out, states, x, dt, decay, b, c, skip, gate, starts):
    assert gate is None, "unsupported gate"
    for row, t in _tokens(starts):
        y = _mamba_step(states[row], x[t], dt[t, :, None, None], decay[:, None, None], b[t], c[t])
        out[t] = y + skip[:, None] * x[t]


@kernel
def selective_state_update_cpu(states, x, dt, decay, b, c, skip, gate, bias, is_soft, slots, targets, _null, out, *_):
    assert gate is None and is_soft, "unsupported scan"
    slots, targets = slots.flatten(), (slots if targets is None else targets).flatten()
    for row, (slot, target) in enumerate(zip(slots.tolist(), targets.tolist(), strict=True)):
        states[target] = states[slot]
        y = _mamba_step(states[target], x[row], softplus(dt[row] + bias)[..., None], decay, b[row], c[row])
        out[row] = y + skip * x[row]


def allow_gated_delta_in_float32():
    """vLLM's entry to these kernels insists on bfloat16, in which a test could not tell a small fault from rounding."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

    def core(qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
        context = get_forward_context()
        layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
        if context.attn_metadata:
            metadata = context.attn_metadata[layer.prefix]
            gdn_attention._cpu_gdn_attention_nonspec(layer, metadata, qkv, b, a, core_attn_out)

    gdn_attention.cpu_gdn_attention_core = core


@kernel
def fused_gdn_gating_cpu(log_decay, a, b, dt_bias):
    return (-log_decay.float().exp() * softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


@kernel
def chunk_gated_delta_rule_cpu(q, k, v, g, beta, states, _final, starts, _head_first, normalizes, slots, _eps=None):
    """The inputs are [1, token, head, ...], and `states` [slot, head, key, value]."""
    assert normalizes, "unsupported delta rule"
    out = torch.empty_like(v)
    for row, t in _tokens(starts):
        state = states[slots[row]]
        query, key = (normalize(_for_each_head(each[0, t], len(state)), dim=-1)[..., None] for each in (q, k))
        state *= g[0, t, :, None, None].exp()
        state += key * (beta[0, t, :, None] * (v[0, t] - (state * key).sum(1)))[:, None]
        out[0, t] = (state * query).sum(1) / q.shape[-1] ** 0.5
    return out, states


@kernel
def fused_sigmoid_gating_delta_rule_update_cpu(log_decay, dt_bias, q, k, v, a, b, states, slots, starts, norms, *_):
    gates = fused_gdn_gating_cpu(log_decay, a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(q, k, v, *gates, states, True, starts, False, norms, slots)[0].transpose(0, 1)
