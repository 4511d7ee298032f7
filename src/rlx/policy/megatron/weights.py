"""A mapped model's weights on their way in and out."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlx.errors import failed_write
from rlx.policy.base import Extent
from rlx.policy.export import as_checkpoint, in_buckets
from rlx.policy.megatron import checkpoint
from rlx.policy.megatron.model import MappedModel
from rlx.policy.megatron.optimizer import MASTER, DistributedAdamW
from rlx.policy.storage import Storage

_FILE_BYTES = 4 * 2**30


class MappedWeights:
    def __init__(self, model: MappedModel, optimizer: DistributedAdamW) -> None:
        self._model, self._optimizer, self.storage = model, optimizer, Storage(sharded=True)
        if model.dtype != torch.float32:  # or the master weights would begin as rounded ones
            for parameter in model.mapped:
                optimizer.put(parameter, MASTER, model.stored(parameter))

    def stream(self, extent: Extent, every_rank: bool = True) -> Iterator[tuple[str, Tensor]]:
        named = self._model.whole(self._optimizer.readable, self._model.dtype, every_rank)
        return as_checkpoint(self._model.blank, named) if extent == "checkpoint" else named

    def save(self, folder: Path) -> None:
        checkpoint.save(self._model, self._optimizer, self.storage, folder)

    def load(self, folder: Path) -> None:
        checkpoint.load(self._model, self._optimizer, self.storage, folder)

    def export(self, folder: Path) -> None:
        """The first rank writes a file at a time."""
        model, files = self._model, dict[str, str]()
        masters = model.whole(partial(self._optimizer.gather, kind=MASTER), torch.float32, every_rank=False)
        named = as_checkpoint(model.blank, masters)
        if dist.get_rank():
            for _ in named:
                pass
            return
        folder.mkdir(exist_ok=True)
        for number, bucket in enumerate(
            in_buckets(((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in named), _FILE_BYTES), 1
        ):
            files |= dict.fromkeys(bucket, name := f"model-{number:05}.safetensors")
            try:
                save_file(bucket, folder / name, {"format": "pt"})
            except SafetensorError as error:
                raise failed_write(error) from None
        if number == 1:
            (folder / name).rename(folder / "model.safetensors")
        else:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
        model.blank.config.save_pretrained(folder)
        if (generation := model.source.folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
