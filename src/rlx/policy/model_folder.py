"""Writes a folder that stands in for the model that came in: its names, its config, and its other tensors and files."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import RunError, failed_write
from rlx.models import pretrained
from rlx.models.base import loaded_dtype
from rlx.models.routers import router_biases
from rlx.models.scalar_lm import SAVED_AS
from rlx.models.stored import StoredModel
from rlx.models.weight_map import WeightMap
from rlx.policy import processor_files
from rlx.policy.buckets import in_buckets

Named = Iterable[tuple[str, Tensor]]

_FILE_BYTES = 4 * 2**30


def write_folder(
    tensors: Named, weight_map: WeightMap, folder: Path, dtype: str, text_settings: Mapping[str, Any] | None = None
) -> None:
    """`tensors` are the module's, under the checkpoint's names. `dtype` is a choice of `model.save_dtype`.

    `text_settings` replace those of the language model in the config.
    """
    stored, blank = weight_map.stored, weight_map.blank
    weight_of = {tensor: name for name, source in weight_map.sources.items() for tensor in source.tensors}
    biases = router_biases(blank)

    def saved_dtype(name: str) -> torch.dtype:
        if dtype != "source" and weight_of.get(name) in biases:  # bfloat16 would round away a step of 0.001
            return torch.float32
        if dtype != "source":
            return loaded_dtype(blank, getattr(torch, dtype), weight_of.get(name, name))
        return stored.tensors[name].dtype if name in stored.tensors else _usual_dtype(stored)

    # With a new head it is of another class, to which the old head and all else that was left out mean nothing.
    unused = [] if weight_map.added else weight_map.unused
    if unused:
        stored.check_unchanged()
    written = _write_tensors(chain(tensors, _read(stored, unused)), saved_dtype, folder)
    if lost := sorted(weight_of.keys() - written):
        raise RunError(f"The policy gave no {lost[0]} for {folder}. Export a checkpoint with `python -m rlx.export`.")
    with stored.settings() as model:
        config = _config(model, dtype)
        if weight_map.added:
            config |= {"architectures": [type(blank).__name__], "id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
            config.pop("num_labels", None)
        for key, value in (text_settings or {}).items():
            _text_section(config)[key] = value
            if key in config or key == "tie_word_embeddings":  # a multimodal class has its own
                config[key] = value
        processor_files.write(model, folder)
        if type(blank).__name__.endswith(SAVED_AS):
            pad_token_id = processor_files.set_padding(model, folder)
            config["pad_token_id"] = _text_section(config)["pad_token_id"] = pad_token_id
        else:
            processor_files.declare_end_tokens(model, folder)
    _write_json(config, folder / "config.json")


def write_dequantized(stored: StoredModel, folder: Path) -> None:
    """Write a plain copy of a quantised model in the dtype that its config names, for a loader that takes only a
    folder.
    """
    _write_tensors(_read(stored, stored.tensors), lambda name: stored.tensors[name].dtype, folder)
    with stored.settings() as model:
        processor_files.write(model, folder)
        _write_json(_config(model, "source"), folder / "config.json")


def _read(stored: StoredModel, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    return ((name, stored.tensors[name][...]) for name in names)


def _usual_dtype(stored: StoredModel) -> torch.dtype:
    return max(stored.tensors.values(), key=lambda tensor: tensor.shape.numel()).dtype


def _write_tensors(named: Named, dtype_of: Callable[[str], torch.dtype], folder: Path) -> set[str]:
    """The host holds one file's tensors at a time. Returns the names."""

    def copies() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in named:  # safetensors refuses views and tensors that share memory
            dtype = dtype_of(name) if tensor.is_floating_point() else tensor.dtype
            yield name, tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    folder.mkdir(parents=True, exist_ok=True)
    shards: dict[Path, list[str]] = {}
    size = 0
    for bucket in in_buckets(copies(), _FILE_BYTES):
        path = folder / f"shard-{len(shards)}"
        shards[path] = list(bucket)
        size += sum(tensor.nbytes for tensor in bucket.values())
        try:
            save_file(bucket, path, {"format": "pt"})
        except SafetensorError as error:
            raise failed_write(error) from None
        bucket.clear()
    files: dict[str, str] = {}
    for number, (path, names) in enumerate(shards.items(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        files |= dict.fromkeys(names, path.rename(folder / name).name)
    if len(shards) > 1:
        _write_json({"metadata": {"total_size": size}, "weight_map": files}, folder / "model.safetensors.index.json")
    return set(files)


def _config(model: ModelConfig, dtype: str) -> dict[str, Any]:
    """The file's own spelling is kept, which other versions of transformers read too, unless overrides change it."""
    if model.config_overrides:
        config = json.loads(pretrained.load_config(model).to_json_string())
    else:
        config = json.loads(Path(model.name, "config.json").read_bytes())
    config.pop("transformers_weights", None)
    if dtype != "source" and "torch_dtype" not in config:
        config["dtype"] = dtype

    def make_plain(section: dict[str, Any]) -> None:
        section.pop("quantization_config", None)
        for key, value in section.items():
            if key in ("dtype", "torch_dtype") and dtype != "source":
                section[key] = dtype
            elif key.endswith("_config") and isinstance(value, dict):
                make_plain(value)

    make_plain(config)
    return config


def _text_section(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or config


def _write_json(values: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
