"""This module has transformers load a checkpoint into a model whose weights are divided by rows over all ranks.

transformers knows every checkpoint's naming, and reads only a rank's rows.
"""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from rlx.models.base import decoder_layers, load_module
from rlx.models.weight_map import WeightMap
from rlx.policy.parameters import Slot, local, replaced, slots

Convert = Callable[..., dict[str, Tensor]]

_CPU = torch.device("cpu")


def load_in_shards(weight_map: WeightMap, device: torch.device, offload: OffloadPolicy) -> Any:
    """Return the model in float32 under FSDP2, with each rank's rows of what it would be if it were loaded whole."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    fsdp_classes: dict[nn.Module, type] = {}

    def shard(model: Any, *_: Any) -> Any:
        for unit in [*decoder_layers(model), model]:
            own_class = type(unit)
            fully_shard(unit, mesh=mesh, offload_policy=offload)
            # transformers would take FSDP's derived class for custom code, and skip some renamings and buffers.
            fsdp_classes[unit], unit.__class__ = type(unit), own_class
        return model

    with (
        # Its own way to do this cannot be told to use the CPU, and is missing for many families.
        mock.patch.object(PreTrainedModel, "maybe_distribute_model", staticmethod(shard)),
        mock.patch.object(WeightConverter, "convert", _converting_shards(WeightConverter.convert, weight_map)),
        mock.patch.object(PreTrainedModel, "initialize_weights", _initializing(PreTrainedModel.initialize_weights)),
    ):
        # Told to load onto a GPU, transformers would first reserve the unsharded model's size there.
        module = load_module(weight_map, _CPU, torch.float32, distributed_config={"tp_size": 1})
    for unit, fsdp_class in fsdp_classes.items():
        unit.__class__ = fsdp_class
    return module.to(_CPU if isinstance(offload, CPUOffloadPolicy) else device)  # the shards are on the mesh's device


def _converting_shards(convert: Convert, weight_map: WeightMap) -> Convert:
    """transformers cuts a checkpoint's tensors before it fuses or splits them, which is right only for stacking."""

    def converted(converter: WeightConverter, name: str, model: Any, **options: Any) -> dict[str, Tensor]:
        if not options.get("loading_info"):  # an export converts too
            return convert(converter, name, model=model, **options)
        if not _only_stacks(converter):
            converter.collected_tensors.clear()
            source = weight_map.sources[name]
            for tensor, pattern in zip(source.tensors, source.patterns, strict=True):
                converter.collected_tensors[pattern].append(weight_map.stored.tensors[tensor][...].float())
            whole = convert(converter, name, model=weight_map.blank, **options)
            return {part: _own_rows(values, model.get_parameter_or_buffer(part)) for part, values in whole.items()}
        shard = local(model.get_parameter_or_buffer(name))
        if shard.numel() == 0:  # transformers fails on a rank whose share has no experts
            return {name: torch.empty(shard.shape, dtype=shard.dtype)}
        return convert(converter, name, model=model, **options)

    return converted


def _only_stacks(converter: WeightConverter) -> bool:
    """Return whether each row of the result comes from tensors of its own, as each expert of a stack does."""
    first, *later = converter.operations
    stacks = isinstance(first, MergeModulelist) and first.dim == 0
    return stacks and all(isinstance(operation, Concatenate) and operation.dim > 0 for operation in later)


def _initializing(initialize: Callable[[Any], None]) -> Callable[[Any], None]:
    """A family's code for what the checkpoint lacks is written for whole tensors, and looks at the others too."""

    def initialized(model: Any) -> None:
        new: list[tuple[Tensor, Tensor]] = []

        def stand_in(_: Slot, shard: Any) -> Tensor:
            if not getattr(shard, "_is_hf_initialized", False):
                new.append((shard, whole := nn.Parameter(torch.zeros(shard.shape, dtype=shard.dtype))))
                return whole
            blank: Any = nn.Parameter(torch.zeros((), dtype=shard.dtype).expand(shard.shape))  # which takes no memory
            blank._is_hf_initialized = True
            return blank

        with replaced(slots(model), stand_in):
            initialize(model)
        for shard, whole in new:
            local(shard.detach()).copy_(_own_rows(whole.detach(), shard))

    return initialized


def _own_rows(values: Tensor | list[Tensor], place: Tensor) -> Tensor:
    whole = values[0] if isinstance(values, list) else values
    if not isinstance(place, DTensor):  # a buffer
        return whole
    # The copy lets go of the other ranks' rows.
    return distribute_tensor(whole, place.device_mesh, place.placements, src_data_rank=None).to_local().clone()
