"""The tensors in a model's folder, read only when they are asked for, and dequantised where they are quantised."""

import json
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from rlx.config.quantization import quantization_of, quantization_problem
from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import download, folders, pretrained
from rlx.models.quantization import dequantized

_MAX_SETTING_BYTES = 2**26  # a larger file beside a model's own code is no vocabulary


class StoredModel:
    """This is a model as its folder holds it. The files are mapped, so a tensor takes no memory until it is read."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self.folder = download.weights_folder(model)
        self.name = download.hub_id(model.name)
        with pretrained.loading("model.name", model.name):
            self.config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
            if problem := quantization_problem(self.name, self.config):
                raise UserError(problem)
            self._stamps = {path: folders.stamp(path) for path in self._weight_paths()}
            tensors = {name: tensor for path in self._stamps for name, tensor in _map(path).items()}
        settings = quantization_of(self.config)
        self.is_quantized = bool(settings)
        self.tensors = dequantized(self.name, tensors, settings, _declared_dtype(self.config))
        self._settings = {"name": _read_settings(self.folder)}
        if model.tokenizer and Path(model.tokenizer).is_dir():
            self._settings["tokenizer"] = _read_settings(Path(model.tokenizer))

    def check_unchanged(self) -> None:
        """The tensors outlast a file that is replaced or removed, but not one that is overwritten in place."""
        for path, (inode, size, modified, _) in self._stamps.items():
            if not path.exists():
                continue
            inode_now, size_now, modified_now, _ = folders.stamp(path)
            if inode_now == inode and (size_now, modified_now) != (size, modified):
                raise UserError(
                    f"{path} was overwritten during the run, and the saved model needs tensors of it that are not "
                    "trained. Restore it, and resume the run."
                )

    @contextmanager
    def settings(self) -> Iterator[ModelConfig]:
        """Gives the model without its weights, in a temporary folder. The original may be replaced in mid-run."""
        with tempfile.TemporaryDirectory(prefix="rlx-") as root:
            for key, files in self._settings.items():
                for name, content in files.items():
                    path = Path(root, key, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
            copies: dict[str, Any] = {key: str(Path(root, key)) for key in self._settings}
            yield replace(self.model, **copies)

    def _weight_paths(self) -> list[Path]:
        if not (names := folders.weight_files(self.folder)):
            raise OSError(f"it has no {' or '.join(folders.WEIGHTS)}, or lacks a shard that their index names.")
        return [self.folder / name for name in names if not name.endswith(".index.json")]


def _read_settings(folder: Path) -> dict[str, bytes]:
    names = [*folders.setting_files(folder), *folders.matching(folder, *folders.LICENCE_FILES)]
    if folders.code_files(folder):  # which may name its vocabulary in any way
        paths = (folder / name for name in set(folders.matching(folder, "*")) - set(folders.weight_files(folder)))
        names += [path.name for path in paths if path.stat().st_size <= _MAX_SETTING_BYTES]
    return {name: (folder / name).read_bytes() for name in names}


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
