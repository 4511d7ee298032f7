"""Puts transformers' whole tensors together from the blocks that Megatron's ranks hold."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.policy.buckets import in_buckets
from rlx.policy.megatron.mapping import Block, MappedParameter

_BATCH_BYTES = 64 * 2**20  # of small tensors that travel together, since a mixture may have 100,000


def assemble(
    parameters: Mapping[Any, MappedParameter],
    blanks: Mapping[str, Tensor],
    value: Callable[[Tensor], Tensor],
    device: torch.device,
    wanted_by: Collection[int],
    on_host: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Yields a tensor like each of `blanks`, made of what `value` gives for each parameter. All ranks call this.

    Each block travels once to the first rank that it is `wanted_by`, which passes the whole tensors on to the other
    such ranks. The rest yield the blanks, which are meta tensors. If only one rank wants them, it may build them
    `on_host`, one by one, and its device holds only one other rank's blocks at a time.
    """
    rank, wanting = dist.get_rank(), sorted(wanted_by)
    parameters_by_name = defaultdict(list)
    for parameter, mapped in parameters.items():
        for name in dict.fromkeys(block.name for block in mapped.blocks):
            parameters_by_name[name].append(parameter)
    suppliers = _choose_suppliers([block for mapped in parameters.values() for block in mapped.blocks], wanting[0])
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL needs all ranks for the first call on a group
    for dtype, batch in _batches(blanks, 0 if on_host else _BATCH_BYTES):
        held: dict[Block, Tensor] = {}
        # All replicas call `value`, which may be a collective among them.
        for parameter in dict.fromkeys(parameter for name in batch for parameter in parameters_by_name[name]):
            mapped = parameters[parameter]
            held.update(zip(mapped.blocks, mapped.split(value(parameter)), strict=True))
        blocks_by_rank: dict[int, list[Block]] = defaultdict(list)
        for name in batch:
            for supplier, blocks in suppliers[name].items():
                blocks_by_rank[supplier] += blocks
        supplied = {block: held[block] for block in blocks_by_rank.pop(rank, ())}
        if supplied and rank != wanting[0]:
            _send_blocks(list(supplied.values()), wanting[0], dtype, device)
        if rank not in wanting:
            yield from batch.items()
            continue
        sizes = [blank.numel() for blank in batch.values()]
        flat = torch.zeros(sum(sizes), dtype=dtype, device="cpu" if on_host else device)
        tensors = {name: part.view(batch[name].shape) for name, part in zip(batch, flat.split(sizes), strict=True)}
        if rank == wanting[0]:
            for block, values in supplied.items():
                tensors[block.name][block.slices] = values
            for peer in sorted(blocks_by_rank):
                _receive_blocks(tensors, peer, blocks_by_rank[peer], device)
        _pass_on(flat, wanting)
        yield from tensors.items()


def _batches(blanks: Mapping[str, Tensor], limit: int) -> Iterator[tuple[torch.dtype, dict[str, Tensor]]]:
    for dtype, alike in itertools.groupby(blanks.items(), lambda named: named[1].dtype):
        for batch in in_buckets(alike, limit):
            yield dtype, batch


def _choose_suppliers(held: list[Block], first: int) -> dict[str, dict[int, list[Block]]]:
    """Return, for each tensor, the blocks that each rank supplies.

    Of the ranks with a copy of a block, the `first` does if it is among them, and else the lowest.
    """
    held_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(held_by_rank, held)
    suppliers: dict[str, dict[int, list[Block]]] = defaultdict(dict)
    seen = set()
    for rank in (first, *range(len(held_by_rank))):
        for block in held_by_rank[rank]:
            if block not in seen:
                seen.add(block)
                suppliers[block.name].setdefault(rank, []).append(block)
    return suppliers


def _send_blocks(blocks: list[Tensor], peer: int, dtype: torch.dtype, device: torch.device) -> None:
    """Copy them one by one, since offloading moves trained parameters to the host and leaves frozen ones."""
    sizes = [values.numel() for values in blocks]
    joined = torch.empty(sum(sizes), dtype=dtype, device=device)
    for part, values in zip(joined.split(sizes), blocks, strict=True):
        part.view(values.shape).copy_(values)
    _exchange(dist.P2POp(dist.isend, joined, peer))


def _receive_blocks(tensors: dict[str, Tensor], peer: int, blocks: list[Block], device: torch.device) -> None:
    sizes = [torch.Size(block.size).numel() for block in blocks]
    joined = tensors[blocks[0].name].new_empty(sum(sizes), device=device)
    _exchange(dist.P2POp(dist.irecv, joined, peer))
    for block, values in zip(blocks, joined.split(sizes), strict=True):
        tensors[block.name][block.slices] = values.view(block.size)


def _pass_on(flat: Tensor, ranks: list[int]) -> None:
    """Copy the first of these ranks' values to the others.

    Unless they are all ranks, those that have the values double in each round. A group of their own would take memory.
    """
    if len(ranks) == dist.get_world_size() > 1:
        dist.broadcast(flat, ranks[0])
        return
    position, having = ranks.index(dist.get_rank()), 1
    while having < len(ranks):
        if position < having and position + having < len(ranks):
            _exchange(dist.P2POp(dist.isend, flat, ranks[position + having]))
        elif having <= position < 2 * having:
            _exchange(dist.P2POp(dist.irecv, flat, ranks[position - having]))
        having *= 2


def _exchange(operation: dist.P2POp) -> None:
    """Runs it as a batch, which uses the group's NCCL communicator and not a new one for each pair of ranks."""
    for work in dist.batch_isend_irecv([operation]):
        work.wait()
