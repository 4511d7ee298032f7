"""Reads blocks of a model's tensors from its files, and nothing around them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.config.policies import ModelKind
from rlx.config.sections import ModelConfig
from rlx.models.kinds import MODEL_CLASSES
from rlx.models.stored import StoredModel
from rlx.models.weight_map import WeightMap, WeightSource
from rlx.policy.megatron.mapping import Block, MappedParameter
from rlx.records import required

log = logging.getLogger(__name__)


def complete_weight_map(model: ModelConfig, kind: ModelKind) -> WeightMap:
    """Megatron takes every weight from the files, so none may be missing but a new scalar head."""
    return MODEL_CLASSES[kind].weight_map(replace(model, allow_missing_weights=False))


def mapped_weight_map(model: ModelConfig, kind: ModelKind) -> WeightMap:
    """rlx's mapping is to transformers' class of a family, whatever code the checkpoint comes with.

    `model.trust_remote_code` still holds for the tokenizer, which the export loads.
    """
    model, model_class = replace(model, allow_missing_weights=False), MODEL_CLASSES[kind]
    untrusted = replace(model, trust_remote_code=False)
    blank = model_class.blank(untrusted)
    has_own_class = any(name.startswith("AutoModel") for name in getattr(blank.config, "auto_map", None) or ())
    if model.trust_remote_code and has_own_class and dist.get_rank() == 0:
        log.warning(
            "policy=megatron computes %s as transformers' %s does, and leaves the model's own code unused. "
            "If that code computes something else, use policy=fsdp.",
            model.name,
            type(blank).__name__,
        )
    return WeightMap(blank, StoredModel(model), model_class.new_weights(untrusted, blank))


def read_block(weight_map: WeightMap, block: Block) -> Tensor:
    if block.name in weight_map.added:  # a new head starts at zero, as under the other backends
        return torch.zeros(block.size)
    names = next((names for names in weight_map.ties if block.name in names), [block.name])
    source = next(weight_map.sources[name] for name in names if name in weight_map.sources)
    if not source.is_converted:
        return weight_map.stored.tensors[source.tensors[0]][block.slices]
    apart = _in_experts_tensor(block, _by_ending(source))
    return weight_map.stored.tensors[apart.name][apart.slices]


def with_experts_apart(
    weight_map: WeightMap, parameters: Mapping[Any, MappedParameter], blanks: Mapping[str, Tensor]
) -> tuple[dict[Any, MappedParameter], dict[str, Tensor]]:
    """Replace each of transformers' stacks of experts by the checkpoint's tensors, if that keeps each expert apart."""
    stacks = {name: _by_ending(source) for name, source in weight_map.sources.items() if source.is_converted}

    def moved(block: Block) -> Block:
        return _in_experts_tensor(block, stacks[block.name]) if block.name in stacks else block

    blanks_apart: dict[str, Tensor] = {}
    for name, blank in blanks.items():
        if name in stacks:
            stored = weight_map.stored.tensors
            blanks_apart |= {part: blank.new_empty(stored[part].shape) for part in stacks[name].values()}
        else:
            blanks_apart[name] = blank
    apart = {key: replace(mapped, blocks=list(map(moved, mapped.blocks))) for key, mapped in parameters.items()}
    return apart, blanks_apart


def _by_ending(source: WeightSource) -> dict[str, str]:
    """Only experts are converted in these families. Their tensors' names may begin otherwise than transformers'."""
    return {name[name.rindex(".experts.") :]: name for name in source.tensors}


def _in_experts_tensor(block: Block, names_by_ending: Mapping[str, str]) -> Block:
    ending, offset = required(block.stored)
    return Block(names_by_ending[ending], offset, block.size[-len(offset) :])
