"""A mapped model's weights on their way in and out."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from rlx.policy.base import WeightSelection
from rlx.policy.export import export_tensors
from rlx.policy.megatron import checkpoint
from rlx.policy.megatron.model import MappedModel
from rlx.policy.megatron.optimizer import MASTER, DistributedAdamW
from rlx.policy.storage import Storage


class MappedWeights:
    """This sends, saves, loads and exports the weights of a `MappedModel`."""

    def __init__(self, model: MappedModel, optimizer: DistributedAdamW) -> None:
        self._model, self._optimizer = model, optimizer
        self.storage = Storage(sharded=True)
        if model.dtype != torch.float32:  # or the master weights would begin as rounded ones
            for parameter in model.mapped:
                optimizer.put(parameter, MASTER, model.stored(parameter))

    def stream(self, selection: WeightSelection, every_rank: bool = True) -> Iterator[tuple[str, Tensor]]:
        named = self._model.full_tensors(self._optimizer.readable, self._model.dtype, every_rank)
        return self._model.weight_map.as_stored(named) if selection == "checkpoint" else named

    def save(self, folder: Path) -> None:
        checkpoint.save(self._model, self._optimizer, self.storage, folder)

    def load(self, folder: Path) -> None:
        checkpoint.load(self._model, self._optimizer, self.storage, folder)

    def export(self, folder: Path) -> None:
        model = self._model
        master = partial(self._optimizer.gather, kind=MASTER)
        masters = model.full_tensors(master, torch.float32, every_rank=False, on_host=True)
        export_tensors(model.weight_map.as_stored(masters), model.weight_map, folder)
