"""The tensors in a model's folder, read only when they are asked for, and dequantised where they are quantised."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlx.config.quantization import quantization_of, quantization_problem
from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import download, pretrained
from rlx.models.quantization import dequantized

# In the order in which transformers looks for them.
_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class StoredModel:
    """Its files are mapped into memory, so a tensor takes none until it is read."""

    def __init__(self, model: ModelConfig) -> None:
        self.model, self.folder = model, download.weights_folder(model)
        self.name = download.hub_id(model.name)
        with pretrained.loading("model.name", model.name):
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
            if problem := quantization_problem(self.name, self.config):
                raise UserError(problem)
            tensors = {name: tensor for path in self._files() for name, tensor in _map(path).items()}
        settings = quantization_of(self.config)
        self.is_quantized = bool(settings)
        self.tensors = dequantized(self.name, tensors, settings, _declared_dtype(self.config))

    def _files(self) -> list[Path]:
        named = self.config.get("transformers_weights")
        for path in (self.folder / name for name in ([named] if named else _FILES)):
            if path.is_file() and path.suffix == ".json":
                shards = set(json.loads(path.read_bytes())["weight_map"].values())
                return [self.folder / shard for shard in sorted(shards)]
            if path.is_file():
                return [path]
        raise OSError(f"it has no {named or 'model.safetensors or pytorch_model.bin'}.")


def _map(path: Path) -> dict[str, Tensor]:
    if path.suffix == ".safetensors":
        return load_file(path)
    from transformers.modeling_utils import load_state_dict

    try:
        return load_state_dict(str(path), weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(f"{path.name} is damaged, or holds more than tensors ({first_line(error)})") from None


def _declared_dtype(config: dict[str, Any]) -> torch.dtype:
    for section in (config, config.get("text_config") or {}):
        if (name := section.get("dtype") or section.get("torch_dtype")) in ("float32", "float16", "bfloat16"):
            return getattr(torch, name)
    return torch.bfloat16
