"""A mapped model's weights on their way in and out."""

from collections.abc import Collection, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.policy.base import WeightSelection
from rlx.policy.export import export_tensors
from rlx.policy.megatron import checkpoint
from rlx.policy.megatron.assembly import assemble
from rlx.policy.megatron.mapping import MappedParameter
from rlx.policy.megatron.model import MappedModel
from rlx.policy.megatron.optimizer import MASTER, DistributedAdamW
from rlx.policy.megatron.source import with_experts_apart
from rlx.policy.storage import Storage


class MappedWeights:
    """This sends, saves, loads and exports the weights of a `MappedModel`."""

    def __init__(self, model: MappedModel, optimizer: DistributedAdamW) -> None:
        self._model, self._optimizer = model, optimizer
        self.storage = Storage(sharded=True)
        if model.dtype != torch.float32:  # or the master weights would begin as rounded ones
            for parameter in model.mapped:
                optimizer.put(parameter, MASTER, model.stored(parameter))

    def stream(self, selection: WeightSelection, senders: Collection[int] | None) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint that keeps each expert apart is gathered that way too, and no rank holds a whole stack."""
        model, readable = self._model, self._optimizer.readable
        wanted_by = range(dist.get_world_size()) if senders is None else senders
        if selection != "checkpoint":
            return assemble(model.mapped, model.blanks(model.dtype), readable, model.device, wanted_by)
        return model.weight_map.as_stored(assemble(*self._with_experts_apart, readable, model.device, wanted_by))

    @cached_property
    def _with_experts_apart(self) -> tuple[dict[Any, MappedParameter], dict[str, Tensor]]:
        return with_experts_apart(self._model.weight_map, self._model.mapped, self._model.blanks(self._model.dtype))

    def save(self, folder: Path) -> None:
        checkpoint.save(self._model, self._optimizer, self.storage, folder)

    def load(self, folder: Path) -> None:
        checkpoint.load(self._model, self._optimizer, self.storage, folder)

    def export(self, folder: Path) -> None:
        model = self._model
        master = partial(self._optimizer.gather, kind=MASTER)
        masters = assemble(model.mapped, model.blanks(torch.float32), master, model.device, [0], on_host=True)
        export_tensors(model.weight_map.as_stored(masters), model.weight_map, folder)
