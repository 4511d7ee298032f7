"""Puts transformers' whole tensors together from the blocks that Megatron's ranks hold."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.policy.megatron.mapping import Block, MappedParameter


def assemble(
    parameters: Mapping[Any, MappedParameter],
    shapes: Mapping[str, torch.Size],
    value: Callable[[Tensor], Tensor],
    dtypes: Mapping[str, torch.dtype],
    device: torch.device,
    every_rank: bool,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of `shapes`, made of what `value` gives for each parameter. All ranks call this together.

    Unless `every_rank` needs them, each block travels once, to the first rank, and the others yield meta tensors.
    """
    rank = dist.get_rank()
    parameters_by_name = defaultdict(list)
    for parameter, mapped in parameters.items():
        for name in dict.fromkeys(block.name for block in mapped.blocks):
            parameters_by_name[name].append(parameter)
    suppliers = _choose_suppliers([block for mapped in parameters.values() for block in mapped.blocks])
    dist.all_reduce(torch.zeros(1, device=device))  # NCCL needs all ranks for the first call on a group
    for name, shape in shapes.items():
        dtype = dtypes[name]
        held: dict[Block, Tensor] = {}
        for parameter in parameters_by_name[name]:  # all replicas call `value`, which may be a collective among them
            mapped = parameters[parameter]
            held.update(zip(mapped.blocks, mapped.split(value(parameter)), strict=True))
        supplied = {block: held[block] for block in suppliers[name].get(rank, ())}
        if every_rank or rank == 0:
            tensor = torch.zeros(shape, dtype=dtype, device=device)
            for block, values in supplied.items():
                tensor[block.slices] = values
            if every_rank:
                dist.all_reduce(tensor)
            else:
                _receive_blocks(tensor, {peer: blocks for peer, blocks in suppliers[name].items() if peer != 0})
        else:
            tensor = torch.empty(shape, dtype=dtype, device="meta")
            if supplied:
                joined = torch.cat([values.flatten() for values in supplied.values()]).to(device, dtype)
                _exchange([dist.P2POp(dist.isend, joined, 0)])
        yield name, tensor


def _choose_suppliers(held: list[Block]) -> dict[str, dict[int, list[Block]]]:
    """Return, for each tensor, the blocks that each rank supplies.

    Of the ranks with a copy of a block, the lowest does.
    """
    held_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(held_by_rank, held)
    suppliers: dict[str, dict[int, list[Block]]] = defaultdict(dict)
    seen = set()
    for rank, blocks in enumerate(held_by_rank):
        for block in blocks:
            if block not in seen:
                seen.add(block)
                suppliers[block.name].setdefault(rank, []).append(block)
    return suppliers


def _receive_blocks(tensor: Tensor, blocks_by_peer: dict[int, list[Block]]) -> None:
    sizes = {peer: [torch.Size(block.size).numel() for block in blocks] for peer, blocks in blocks_by_peer.items()}
    joined = {peer: tensor.new_empty(sum(sizes[peer])) for peer in blocks_by_peer}
    _exchange([dist.P2POp(dist.irecv, buffer, peer) for peer, buffer in joined.items()])
    for peer, blocks in blocks_by_peer.items():
        for block, values in zip(blocks, joined[peer].split(sizes[peer]), strict=True):
            tensor[block.slices] = values.view(block.size)


def _exchange(operations: list[dist.P2POp]) -> None:
    """Runs them as a batch, which uses the group's NCCL communicator and not a new one for each pair of ranks."""
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()
