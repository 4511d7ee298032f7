"""Checkpoints in the format of `policy=fsdp`, so that they outlast versions of Megatron, and either backend reads both.

Each rank writes and reads its own blocks of transformers' tensors.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from rlx.policy.megatron.mapping import Block
from rlx.policy.megatron.model import MappedModel
from rlx.policy.megatron.optimizer import MASTER, MOMENTS, DistributedAdamW
from rlx.policy.storage import Storage

Blocks = dict[tuple[str, tuple[int, ...]], Tensor]  # by key and offset


def save(model: MappedModel, optimizer: DistributedAdamW, storage: Storage, folder: Path) -> None:
    blocks: Blocks = {}
    shapes: dict[str, torch.Size] = {}
    for number, (parameter, mapped) in enumerate(model.mapped.items()):
        replicas = optimizer.replicas(parameter)
        for kind in (MASTER, *MOMENTS) if parameter.requires_grad else (MASTER,):
            parts = mapped.split(optimizer.gather(parameter, kind))
            if number % replicas.size() == replicas.rank():  # the replicas share the writing
                for block, part in zip(mapped.blocks, parts, strict=True):
                    blocks[_key(block, kind), block.offset] = part.to("cpu", copy=True)
                    shapes[_key(block, kind)] = model.shapes[block.name]
        for block in mapped.blocks if parameter.requires_grad else ():
            steps = optimizer.router_steps if _is_of_router(block.name) else optimizer.steps
            blocks[_key(block, "step"), ()] = torch.tensor(float(steps))
            shapes[_key(block, "step")] = torch.Size()
    storage.write_with(_Writer(blocks, shapes), folder)


def load(model: MappedModel, optimizer: DistributedAdamW, storage: Storage, folder: Path) -> None:
    """A router's bias that the checkpoint lacks stays as it is, and so does the state of a router that was frozen."""
    saved = storage.names(folder)
    steps, router_steps = torch.empty(()), torch.tensor(float(optimizer.router_steps))
    counts: Blocks = {(f"optimizer.{next(iter(model.shapes))}.step", ()): steps}
    if of_routers := sorted(key for key in saved if _is_of_router(key) and key.endswith(".step")):
        counts[of_routers[0], ()] = router_steps
    for kind in (MASTER, *MOMENTS):  # one at a time, to spare host memory
        wanted = {
            parameter: mapped
            for parameter, mapped in model.mapped.items()
            if (kind == MASTER or parameter.requires_grad)
            and (_key(mapped.blocks[0], kind) in saved or not _is_of_router(mapped.blocks[0].name))
        }
        held = [block for mapped in wanted.values() for block in mapped.blocks]
        blocks = {(_key(block, kind), block.offset): torch.empty(block.size) for block in held} | counts
        storage.load({}, folder, _Reader(blocks, {_key(block, kind): model.shapes[block.name] for block in held}))
        for parameter, mapped in wanted.items():
            parts = [blocks[_key(block, kind), block.offset] for block in mapped.blocks]
            optimizer.put(parameter, kind, mapped.join(parts, parameter))
    optimizer.set_steps(int(steps), int(router_steps))


def _is_of_router(name: str) -> bool:
    return ".mlp.gate." in name


def _key(block: Block, kind: str) -> str:
    return f"model.{block.name}" if kind == MASTER else f"optimizer.{block.name}.{kind}"


def _chunk(offset: tuple[int, ...], tensor: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offset), tensor.shape)


class _Writer(dcp.DefaultSavePlanner):
    """This planner has torch's distributed checkpoint write each block as a shard of transformers' tensor."""

    def __init__(self, blocks: Blocks, shapes: dict[str, torch.Size]) -> None:
        super().__init__(flatten_state_dict=False)
        self._blocks, self._shapes = blocks, shapes

    def create_local_plan(self) -> dcp.SavePlan:
        properties = TensorProperties(torch.float32)
        return dcp.SavePlan(
            [
                dcp.WriteItem(
                    MetadataIndex(key, offset),
                    WriteItemType.SHARD,
                    tensor_data=TensorWriteData(_chunk(offset, tensor), properties, self._shapes[key]),
                )
                for (key, offset), tensor in self._blocks.items()
            ]
        )

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._blocks[write_item.index.fqn, tuple(write_item.index.offset or ())]


class _Reader(dcp.DefaultLoadPlanner):
    """This planner has torch's distributed checkpoint read each block from whichever shards hold it."""

    def __init__(self, blocks: Blocks, shapes: dict[str, torch.Size]) -> None:
        super().__init__(flatten_state_dict=False)
        self._blocks, self._shapes = blocks, shapes

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        saved: dict[str, Any] = self.metadata.state_dict_metadata
        if other := [key for key, shape in self._shapes.items() if key not in saved or saved[key].size != shape]:
            raise ValueError(f"it has no {other[0]} of this size")
        blocks = self._blocks.items()
        return dcp.LoadPlan(
            [
                item
                for (key, offset), tensor in blocks
                for item in create_read_items_for_chunk_list(key, saved[key], [_chunk(offset, tensor)])
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index.fqn, tuple(index.offset or ())]
