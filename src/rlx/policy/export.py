"""A policy's weights on their way out, to an engine or to a folder, with any adapters merged in."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.models.base import Model, loaded_dtype
from rlx.models.routers import router_biases
from rlx.models.weight_map import WeightMap
from rlx.policy import lora
from rlx.policy.adapter_folder import write_adapter_folder
from rlx.policy.base import WeightSelection
from rlx.policy.model_folder import write_folder
from rlx.policy.parameters import full_tensor, replaced, slots


def export(module: Any, adapters: Any, weight_map: WeightMap, device: torch.device, folder: Path) -> None:
    """All ranks call this, and the first writes. Any adapters are written apart as well."""
    export_tensors(weight_map.as_stored(all_weights(module, device)), weight_map, folder)
    if adapters:
        parts = [part for name, part in module.named_modules() if name.rpartition(".")[2].startswith("lora_")]
        with replaced(
            [slot for part in parts for slot in slots(part)], lambda _, tensor: full_tensor(tensor, device).cpu()
        ):
            if _is_writer():  # in a subfolder, or from_pretrained would load them instead of the merged weights
                write_adapter_folder(adapters, weight_map, folder / "adapter")


def export_tensors(tensors: Iterator[tuple[str, Tensor]], weight_map: WeightMap, folder: Path) -> None:
    """`tensors` has the checkpoint's names. Each takes all ranks, so they all go to the end even if a write fails."""
    try:
        if _is_writer():
            write_folder(tensors, weight_map, folder, weight_map.stored.model.save_dtype)
    finally:
        for _ in tensors:
            pass


def all_weights(module: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yields the full tensors in float32, with the buffers that a checkpoint holds."""
    return chain(lora.plain_weights(module, device, lambda _: torch.float32, True), lora.plain_buffers(module, device))


def named_weights(
    model: Model, weight_map: WeightMap, device: torch.device, selection: WeightSelection, has_adapters: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the full tensors that an engine is sent.

    Without adapters, that includes the routers' biases, and frozen routers, which may have been trained before a
    resume. An engine that takes a checkpoint gets all persistent buffers, since it may hold them as parameters, which
    it discards when it sleeps.
    """
    module, frozen_too = model.module, selection != "trained" or not has_adapters
    named = lora.plain_weights(module, device, partial(loaded_dtype, module, model.dtype), frozen_too)
    if selection == "checkpoint":
        return weight_map.as_stored(chain(named, lora.plain_buffers(module, device)))
    return named if has_adapters else chain(named, router_biases(module).items())


def _is_writer() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0
