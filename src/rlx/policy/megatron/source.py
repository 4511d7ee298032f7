"""Reads blocks of a model's tensors from its files, and nothing around them."""

from dataclasses import replace

import torch
from torch import Tensor

from rlx.config.policies import ModelKind
from rlx.config.sections import ModelConfig
from rlx.models.kinds import MODEL_CLASSES
from rlx.models.weight_map import WeightMap
from rlx.policy.megatron.mapping import Block


def complete_weight_map(model: ModelConfig, kind: ModelKind) -> WeightMap:
    """Megatron takes every weight from the files, so none may be missing but a new scalar head."""
    return MODEL_CLASSES[kind].weight_map(replace(model, allow_missing_weights=False))


def read_block(weight_map: WeightMap, block: Block) -> Tensor:
    if block.name in weight_map.added:  # a new head starts at zero, as under the other backends
        return torch.zeros(block.size)
    names = next((names for names in weight_map.ties if block.name in names), [block.name])
    source = next(weight_map.sources[name] for name in names if name in weight_map.sources)
    if not source.is_converted:
        return weight_map.stored.tensors[source.tensors[0]][block.slices]
    assert block.stored is not None  # only experts are converted in these families
    ending, offset = block.stored
    name = next(tensor for tensor in source.tensors if tensor.endswith(ending))
    return weight_map.stored.tensors[name][Block(name, offset, block.size[-len(offset) :]).slices]
