"""Writes a model as `from_pretrained` reads it, with any adapters merged in, and apart as well."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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


def export(module: Any, adapters: Any, device: torch.device, folder: Path) -> None:
    """All ranks call this. The first gathers the model in its host memory, and writes it."""
    writes = not dist.is_initialized() or dist.get_rank() == 0

    def gather(_: Slot, tensor: Tensor) -> Tensor:
        return whole(tensor, device).to("cpu" if writes else "meta")

    with replaced(slots(module), gather):
        if writes:
            _write(module, adapters, folder)


def named_weights(model: Model, device: torch.device, extent: Extent) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors that an engine is sent, in the dtype of the arithmetic."""
    named = lora.plain_weights(model.module, device, model.dtype, extent != "trained")
    return as_checkpoint(model.module, named) if extent == "checkpoint" else named


def as_checkpoint(module: Any, named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """transformers renames some weights when it loads them, and fuses a layer's experts. Other engines do their own."""
    for name, tensor in named:
        yield from revert_weight_conversion(module, {name: tensor}).items()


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
