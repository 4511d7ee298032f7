"""Reads blocks of a model's tensors from its safetensors files, and nothing around them."""

from typing import Any

from safetensors import safe_open
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import download, pretrained
from rlx.policy.megatron.mapping import Block


class Source:
    def __init__(self, model: ModelConfig) -> None:
        self._name, self.folder = model.name, download.weights_folder(model)
        with pretrained.loading("model.name", model.name):
            files: list[Any] = [safe_open(path, "pt") for path in sorted(self.folder.glob("model*.safetensors"))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118  # no mapping

    def read(self, block: Block) -> Tensor:
        if block.name not in self._files and block.stored:
            block = Block(*block.stored, block.size[-len(block.stored[1]) :])
        if block.name not in self._files:
            raise UserError(f"model.name={self._name} has no {block.name} in its safetensors files. Use policy=fsdp.")
        return self._files[block.name].get_slice(block.name)[block.slices]
