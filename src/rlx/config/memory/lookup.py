"""This module finds what this machine knows of a model without loading it, and without a network."""

import json
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from rlx.config.checkpoint_patterns import one_model_of
from rlx.config.memory.shape import ModelShape
from rlx.config.paths import START_MODEL, adapter_base, is_adapter, is_exported_first, is_hub_id
from rlx.config.sections import ModelConfig
from rlx.errors import UserError

_UNITS = {"b": 1e9, "m": 1e6}


@dataclass(frozen=True)
class FoundModel:
    """This is a model's shape, with how far it can be trusted."""

    shape: ModelShape
    is_rough: bool = False  # only its number of parameters is known, and the other sizes are typical ones
    is_quantized: bool = False


def find_model(model: ModelConfig) -> FoundModel | None:
    """Size a model by its config.json, or else roughly by its name. Return None if neither tells."""
    model = _start_model(model)
    config, parameters = read_config(model), None
    is_quantized = bool(config and config.get("quantization_config"))
    # Quantised tensors are packed, and overrides may change the sizes, so in both cases the files would mislead.
    if config and not is_quantized and not model.config_overrides:
        shape = ModelShape.of(config)
        parameters = _stored_parameters(model, tied=bool(shape and shape.tied))
    if config and (shape := ModelShape.of(config, parameters)):
        return FoundModel(shape, is_quantized=is_quantized)
    shape = ModelShape.typical(parameters) if parameters else _shape_by_name(model.name)
    return FoundModel(shape, is_rough=True) if shape else None


def read_config(model: ModelConfig) -> dict[str, Any] | None:
    """Return a model's config.json with the overrides, from a folder, a checkpoint's run or the Hugging Face cache."""
    config = _read_json(_file(_start_model(model), "config.json"))
    if config is None:
        return None
    for name, value in model.config_overrides.items():  # as transformers does, it merges a section such as text_config
        is_section = isinstance(value, dict) and isinstance(config.get(name), dict)
        config[name] = config[name] | value if is_section else value
    return config


def _start_model(model: ModelConfig) -> ModelConfig:
    """A checkpoint or an adapter holds no config.json. It has the sizes of the model that it was trained from."""
    model = replace(model, name=one_model_of(model.name))
    if not is_exported_first(model.name):
        return model
    # A damaged run or adapter is reported when it is exported.
    with suppress(OSError, yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, UserError):
        if is_adapter(model.name):
            name, revision = adapter_base(model.name)
        elif (run := Path(model.name).resolve().parents[1]).joinpath(START_MODEL).is_dir():
            name, revision = str(run / START_MODEL), None
        else:
            state = json.loads(Path(model.name, "state.json").read_bytes() or "{}")
            saved = state.get("model_settings") or yaml.safe_load((run / "config.yaml").read_bytes())["model"]
            name, revision = saved["name"], saved.get("revision")
        return replace(model, name=name, revision=revision)
    return model


def _file(model: ModelConfig, filename: str) -> Path | None:
    name = model.name
    if not is_hub_id(name):
        return Path(name, filename) if Path(name, filename).is_file() else None
    from huggingface_hub import try_to_load_from_cache  # slow to import, and most checks need no hub model

    with suppress(ValueError):  # an id that the hub does not allow is reported when the model is loaded
        if isinstance(cached := try_to_load_from_cache(name, filename, revision=model.revision), str):
            return Path(cached)
    return None


def _read_json(path: Path | None) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):  # a damaged file is reported when the model is loaded
        if path and isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return None


def _stored_parameters(model: ModelConfig, tied: bool) -> int | None:
    """Count parameters in the headers of a model's safetensors files, if all of them are at hand."""
    index = _read_json(_file(model, "model.safetensors.index.json")) or {}
    total = 0
    for filename in set(index.get("weight_map", {}).values()) or {"model.safetensors"}:
        if not (path := _file(model, filename)):
            return None
        try:
            with safe_open(path, "numpy") as file:
                sizes = {key: math.prod(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):  # a damaged file is reported when the model is loaded
            return None
        if tied:  # some checkpoints store the shared matrix twice
            sizes.pop("lm_head.weight", None)
        total += sum(sizes.values())
    return total


def _shape_by_name(name: str) -> ModelShape | None:
    """Read sizes such as 1.5B, 1_8B, 135M, 8x7B and 30B-A3B."""
    name = re.sub(r"(?<![a-z\d.])(\d)_(\d[bm])(?![a-z])", r"\1.\2", Path(name).name.lower())
    if not (size := re.search(r"(?<![a-z\d.])(?:(\d+)x)?(\d+(?:\.\d+)?)([bm])(?![a-z])", name)):
        return None
    each = float(size[2]) * _UNITS[size[3]]
    if size[1]:  # the experts share a fifth or so of each one's size, and two of them work on a token
        return ModelShape.typical(each * (0.2 + 0.8 * int(size[1])), active=1.8 * each)
    active = re.search(r"(?<![a-z\d])a(\d+(?:\.\d+)?)([bm])(?![a-z])", name)
    return ModelShape.typical(each, active and float(active[1]) * _UNITS[active[2]]) if each else None
