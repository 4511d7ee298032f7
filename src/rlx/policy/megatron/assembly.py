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
    on_host: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of `shapes`, made of what `value` gives for each parameter. All ranks call this together.

    Unless `every_rank` needs them, each block travels once, to the first rank, and the others yield meta tensors.
    That rank may then build them `on_host`, and its device holds only one other rank's blocks at a time.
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
            tensor = torch.zeros(shape, dtype=dtype, device="cpu" if on_host else device)
            for block, values in supplied.items():
                tensor[block.slices] = values
            if every_rank:
                dist.all_reduce(tensor)
            else:
                for peer in sorted(suppliers[name].keys() - {0}):
                    _receive_blocks(tensor, peer, suppliers[name][peer], device)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="meta")
            if supplied:
                joined = torch.cat([values.flatten() for values in supplied.values()]).to(device, dtype)
                _exchange(dist.P2POp(dist.isend, joined, 0))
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


def _receive_blocks(tensor: Tensor, peer: int, blocks: list[Block], device: torch.device) -> None:
    sizes = [torch.Size(block.size).numel() for block in blocks]
    joined = tensor.new_empty(sum(sizes), device=device)
    _exchange(dist.P2POp(dist.irecv, joined, peer))
    for block, values in zip(blocks, joined.split(sizes), strict=True):
        tensor[block.slices] = values.view(block.size)


def _exchange(operation: dist.P2POp) -> None:
    """Runs it as a batch, which uses the group's NCCL communicator and not a new one for each pair of ranks."""
    for work in dist.batch_isend_irecv([operation]):
        work.wait()
