"""Sends CPU tensors down the GPU's branches. Only what needs the device itself is replaced: a kernel, and recording."""

import sys
from types import SimpleNamespace

import torch

from rlx.generation.torch import decoder, graphs
from rlx.models import attention, tree_attention


def take_gpu_branches(monkeypatch):
    """Returns a list that gains an entry for each replay of a graph."""
    replays = []

    def record(step):
        return lambda: replays.append(step) or step()

    monkeypatch.setattr(decoder, "_is_gpu", lambda device: True)
    monkeypatch.setattr(graphs, "record", record)
    kernel = SimpleNamespace(decode_attention=plain_decode_attention)
    monkeypatch.setitem(sys.modules, "rlx.generation.torch.decode_kernel", kernel)
    for module in (attention, tree_attention):
        monkeypatch.setattr(module, "fits_cpu_kernel", lambda *_: False)
    return replays


def plain_decode_attention(query, key, value, prompt_cache, answer_cache, positions, offsets, prompt_slots, options):
    """What the Triton kernel must compute, a row at a time. It rounds where the kernel does."""
    output = value.new_zeros(*query.shape[:-1], value.shape[-1])
    places = zip(positions.tolist(), offsets.tolist(), prompt_slots.tolist(), strict=True)
    for row, (position, offset, slot) in enumerate(places):
        if not position:
            continue
        answer_cache[0][row, :, offset], answer_cache[1][row, :, offset] = key[:, row], value[:, row]
        keys, values = (
            torch.cat([prompt[slot, :, : position - offset], answer[row, :, : offset + 1]], 1).float()
            for prompt, answer in zip(prompt_cache, answer_cache, strict=True)
        )
        if options.window:
            keys, values = keys[:, -options.window :], values[:, -options.window :]
        scores = query[:, :, row].float() @ keys.mT * options.scale
        if options.softcap:
            scores = (scores / options.softcap).tanh() * options.softcap
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.float().view(*scores.shape[:2], 1)], -1)
        weights = scores.softmax(-1)[..., : keys.shape[1]].to(value.dtype).float()
        output[:, :, row] = weights @ values
    return output
