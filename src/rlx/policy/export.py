"""Writes a model as `from_pretrained` reads it, with any adapters merged in, and apart as well."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlx.errors import failed_write
from rlx.models.base import Model
from rlx.policy import lora
from rlx.policy.base import Extent
from rlx.policy.parameters import Slot, replaced, slots, whole

_siblings: WeakKeyDictionary[Any, dict[str, list[str]]] = WeakKeyDictionary()  # by module


def export(module: Any, adapters: Any, device: torch.device, folder: Path) -> None:
    """All ranks call this. The first gathers the model in its host memory, and writes it."""
    writes = not dist.is_initialized() or dist.get_rank() == 0

    def gather(_: Slot, tensor: Tensor) -> Tensor:
        return whole(tensor, device).to("cpu" if writes else "meta")

    with replaced(slots(module), gather):
        if writes:
            _write(module, adapters, folder)


def named_weights(model: Model, device: torch.device, extent: Extent) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors that an engine is sent.

    An engine that takes a checkpoint gets the persistent buffers too. Training never changes them, but such an engine
    may hold them as parameters, which it discards when it sleeps.
    """
    module = model.module
    named = lora.plain_weights(module, device, partial(loaded_dtype, module, model.dtype), extent != "trained")
    if extent != "checkpoint":
        return named
    return as_checkpoint(module, chain(named, lora.plain_buffers(module, device)))


def loaded_dtype(module: Any, dtype: torch.dtype, name: str) -> torch.dtype:
    """The dtype of this parameter when transformers loads the model in `dtype`. Some families keep a few in float32."""
    patterns = module._keep_in_fp32_modules_strict or ()
    return torch.float32 if any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns) else dtype


def as_checkpoint(module: Any, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Undoes what transformers does when it loads a checkpoint: it renames, fuses and splits some weights."""
    siblings, waiting = _split_together(module), {}
    for name, tensor in named:
        waiting[name] = tensor
        parts = siblings.get(name, [name])
        if all(part in waiting for part in parts):
            yield from revert_weight_conversion(module, {part: waiting.pop(part) for part in parts}).items()


def _split_together(module: Any) -> dict[str, list[str]]:
    """For each parameter, all those that come from the same tensors of a checkpoint. Most are alone."""
    if module not in _siblings:
        by_source = defaultdict(list)
        for name, shape in lora.plain_shapes(module).items():
            sources = revert_weight_conversion(module, {name: torch.empty(shape, device="meta")})
            by_source[frozenset(sources)].append(name)
        _siblings[module] = {name: names for names in by_source.values() for name in names}
    return _siblings[module]


def in_buckets(named: Iterator[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    yield bucket


def _write(module: Any, adapters: Any, folder: Path) -> None:
    # Saving checks a generation config more strictly than loading did, and many published ones would fail.
    generation, module.generation_config = getattr(module, "generation_config", None), GenerationConfig()
    try:
        # Not the module's own method, which Automodel replaces.
        PreTrainedModel.save_pretrained(module, folder, state_dict=lora.merged_state(module) if adapters else None)
        if generation:
            generation.to_json_file(folder / "generation_config.json")
        if adapters:  # in a subfolder, or from_pretrained would load them instead of the merged weights
            adapters.save_pretrained(folder / "adapter", save_embedding_layers=False)
    except SafetensorError as error:
        raise failed_write(error) from None
    finally:
        module.generation_config = generation
