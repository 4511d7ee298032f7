"""A double for DeepEP's kernels, under which the rest of Automodel's dispatcher and its experts run on a CPU."""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single


def _exchange(rows, sent, received, group):
    return all_to_all_single(rows.new_empty(sum(received), rows.shape[1]), rows, received, sent, group)


def _dispatch(hidden, chosen, weights, experts, group, **_):
    """As in DeepEP, a token goes once to each rank that has one of its experts, and other ranks' experts become -1."""
    assert (hidden.dtype, weights.dtype, chosen.dtype) == (torch.bfloat16, torch.float32, torch.int64)
    count = experts // group.size()
    tokens = [(chosen // count == rank).any(1).nonzero()[:, 0] for rank in range(group.size())]
    sent, order = [len(part) for part in tokens], torch.cat(tokens)
    received = torch.empty(group.size(), dtype=torch.int64)
    dist.all_to_all_single(received, torch.tensor(sent), group=group)
    sizes = sent, received.tolist()
    rows, ids, scores = (_exchange(tensor[order], *sizes, group) for tensor in (hidden, chosen, weights))
    ids = torch.where(ids // count == group.rank(), ids % count, -1)
    return rows, ids, scores, torch.bincount(ids[ids >= 0], minlength=count), (order, sizes, len(hidden))


def _combine(rows, group, handle, **_):
    assert rows.dtype == torch.bfloat16
    order, (sent, received), tokens = handle
    return rows.new_zeros(tokens, rows.shape[1]).index_add(0, order, _exchange(rows, received, sent, group)), None


def install():
    """Returns what undoes it, and the stand-in for the function that makes DeepEP's buffer."""
    from nemo_automodel.components.moe.megatron import fused_a2a, token_dispatcher

    config = token_dispatcher.TokenDispatcherConfig

    def without_transformer_engine(**options):
        return config(**options | {"moe_permute_fusion": False})

    patches = ExitStack()
    patches.enter_context(mock.patch.multiple(token_dispatcher, fused_dispatch=_dispatch, fused_combine=_combine))
    name = "nemo_automodel.components.moe.experts.TokenDispatcherConfig"
    patches.enter_context(mock.patch(name, without_transformer_engine))
    return patches, patches.enter_context(mock.patch.object(fused_a2a, "get_buffer"))
