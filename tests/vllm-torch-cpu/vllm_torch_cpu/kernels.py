"""PyTorch stand-ins for the compiled CPU kernels that the official wheel leaves out.

Enough for causal decoders, dense or with SiLU experts. No speculative decoding, ALiBi, sinks or soft caps.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

_KERNELS = {}


def kernel(fn):
    _KERNELS[fn.__name__] = fn
    return fn


def install():
    for name, fn in _KERNELS.items():
        setattr(torch.ops._C, name, fn)


def _batch(slots, starts):
    """Yield (row in the batch, slot in the request table, first token, end token)."""
    starts = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, starts[row], starts[row + 1]


@kernel
def init_cpu_memory_env(nodes):
    pass


@kernel
def gather_block_table_cpu(table, out, slots, used, _padded):
    for row, slot in enumerate(slots.tolist()):
        n = int(used[slot])
        out[row, :n] = table[slot, :n]


@kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, enabled, pad):
    out.fill_(pad)
    if enabled:
        for _, slot, a, b in _batch(slots, starts):
            p = positions[a:b]
            out[a:b] = table[slot, p // block].long() * block + p % block


@kernel
def prepare_prefill_inputs_cpu(ids, upcoming, slots, starts, tokens, prompt_len, done):
    for _, slot, a, b in _batch(slots, starts):
        at, total = int(done[slot]), int(prompt_len[slot])
        if at < total:
            end = at + b - a
            ids[a:b] = tokens[slot, at:end]
            upcoming[0, slot] = tokens[slot, end] if end < total else 0


@kernel
def prepare_pos_seq_lens_cpu(slots, starts, done, positions, seq_lens):
    seq_lens.zero_()
    for row, slot, a, b in _batch(slots, starts):
        at = int(done[slot])
        positions[a:b] = torch.arange(at, at + b - a)
        seq_lens[row] = at + b - a


@kernel
def prepare_mrope_positions_cpu(positions, _prompt_positions, _shifts, slots, starts, _prompt_len, done):
    """In text, all axes count tokens."""
    for _, slot, a, b in _batch(slots, starts):
        positions[:, a:b] = torch.arange(b - a) + done[slot]


@kernel
def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, seq_lens, prompt_len, _draft, _cu, n_logits, n_new):
    assert n_logits == len(slots) and n_new == 1, "speculative decoding is not supported"
    tail = starts[1 : n_logits + 1].long() - 1
    decoding = seq_lens[:n_logits] > prompt_len[slots]
    ids[tail[decoding]] = last[slots[decoding], 0].to(ids.dtype)
    return tail


@kernel
def post_update_cpu(slots, done, last, counts, sampled, n_sampled, n_rejected, starts, tokens, length):
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : int(n_sampled[row])].tolist():
            tokens[slot, int(length[slot])] = last[slot] = token
            length[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        fed = 0 if starts is None else int(starts[row + 1] - starts[row])
        done[slot] += fed - int(n_rejected[row])


@kernel
def get_prompt_logprobs_token_ids_cpu(n, starts, slots, done, tokens):
    out = torch.zeros(n, dtype=torch.int64)
    for _, slot, a, b in _batch(slots, starts):
        targets = tokens[slot, int(done[slot]) + 1 :][: b - a]
        out[a : a + len(targets)] = targets
    return out


@kernel
def gumbel_sample_cpu(logits, slots, temperature, seeds, positions, scale, _drafting, _fp64):
    out = torch.empty(len(logits), dtype=torch.int64)
    for row, slot in enumerate(slots.tolist()):
        t, x = float(temperature[slot]), logits[row].float()
        if t > 0:  # the draw depends on the request's seed and the position only
            rng = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))) % 2**32)
            cdf = (x / t if scale else x).softmax(-1).double().cumsum(0)
            u = torch.rand((), dtype=torch.float64, generator=rng)
            out[row] = torch.searchsorted(cdf, u * cdf[-1], right=True).clamp(max=len(x) - 1)
        else:
            out[row] = x.argmax()
    return out


@kernel
def apply_logit_bias_cpu(
    logits, slots, positions, n_allowed, allowed, n_bias, bias_ids, bias, min_len, n_stop, _restore, stop, _check
):
    for row, slot in enumerate(slots.tolist()):
        x = logits[row]
        if n := int(n_allowed[slot]):
            banned = torch.ones_like(x, dtype=torch.bool)
            banned[allowed[slot, :n]] = False
            x[banned] = -torch.inf
        if n := int(n_bias[slot]):
            x[bias_ids[slot, :n]] += bias[slot, :n]
        if positions[row] + 1 < min_len[slot]:
            x[stop[slot, : int(n_stop[slot])]] = -torch.inf


@kernel
def get_scheduler_metadata(*_):
    return None


@kernel
def cpu_attn_reshape_and_cache(k, v, k_cache, v_cache, slots, *_):
    """Each cache is [block, kv head, offset in block, head dim]."""
    live = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[live] // k_cache.shape[2], slots[live] % k_cache.shape[2]
    k_cache[block, :, offset] = k[live]
    v_cache[block, :, offset] = v[live]


@kernel
def cpu_attention_with_kv_cache(
    q, k_cache, v_cache, out, starts, seq_lens, scale, causal, alibi, window, table, cap, _meta, sinks, *_
):
    assert causal and alibi is None and sinks is None and not cap, "unsupported attention variant"
    size, starts = k_cache.shape[2], starts.tolist()
    for row, n in enumerate(seq_lens.tolist()):
        a, b = starts[row], starts[row + 1]
        if a == b:
            continue
        blocks = table[row, : -(-n // size)]
        k, v = (c.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, :n] for c in (k_cache, v_cache))
        mask = None
        if b - a > 1 or window > 0:
            age = torch.arange(n - (b - a), n)[:, None] - torch.arange(n)
            mask = (age >= 0) & (age < window) if window > 0 else age >= 0
        o = scaled_dot_product_attention(q[a:b].transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True)
        out[a:b] = o[0].transpose(0, 1)


@kernel
def prepack_moe_weight(weight, out, _isa):
    out.copy_(weight)


@kernel
def cpu_fused_moe(out, hidden, gate_up, down, gate_up_bias, down_bias, weights, experts, unweighted, activation, _isa):
    """`weights` and `experts` are [token, choice]. The matrices are [expert, output, input]."""
    assert gate_up_bias is None and down_bias is None and activation == "silu" and not unweighted, "unsupported experts"
    total = torch.zeros_like(hidden)
    for expert in experts.unique().tolist():
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, up = (hidden[tokens] @ gate_up[expert].T).chunk(2, -1)
        total.index_add_(
            0, tokens, (silu(gate) * up) @ down[expert].T * weights[tokens, choices, None].to(hidden.dtype)
        )
    out.copy_(total)
