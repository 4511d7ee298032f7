"""From checkpoints to a model that `from_pretrained` reads, in this process and on its CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from rlx.config.policies import ModelKind
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.models.base import load_module
from rlx.models.kinds import MODEL_CLASSES
from rlx.models.routers import router_biases
from rlx.models.weight_map import WeightMap
from rlx.policy import lora
from rlx.policy.adapter_folder import load_merged, write_adapter_folder
from rlx.policy.export import all_weights
from rlx.policy.model_folder import write_folder
from rlx.policy.routing import router_state
from rlx.policy.storage import Storage

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Stored:
    """This is a policy's checkpoint on the disk, with the model that it was trained from."""

    weights: Path
    model: ModelConfig  # that its run started from, which supplies all that was not trained


def write_model(checkpoints: Sequence[Stored], folder: Path, dtype: str = "float32") -> None:
    """Writes the mean of the checkpoints. Adapters are merged first: a mean of products is no product of means."""
    total, weight_map = _merged(checkpoints[0])
    with torch.no_grad():
        for checkpoint in checkpoints[1:]:
            weights = _learned(_merged(checkpoint)[0])
            shapes = {name: parameter.shape for name, parameter in weights.items()}
            if shapes != {name: parameter.shape for name, parameter in _learned(total).items()}:
                raise UserError(
                    f"{checkpoint.weights.parent} holds another kind of model than the first. Leave it out."
                )
            for name, parameter in _learned(total).items():
                parameter += weights.pop(name)
        for parameter in _learned(total).values():
            parameter /= len(checkpoints)
    write_folder(weight_map.as_stored(all_weights(total, _CPU)), weight_map, folder, dtype)


def write_adapter(checkpoint: Stored, folder: Path, dtype: str = "float32") -> None:
    """Writes a checkpoint's adapters. The model that came in has none, so under `source` they stay in float32."""
    _, adapters, weight_map = _load(checkpoint)
    write_adapter_folder(adapters if dtype == "source" else adapters.to(getattr(torch, dtype)), weight_map, folder)
    pretrained.load_tokenizer(checkpoint.model).save_pretrained(folder)


def write_merged(base: ModelConfig, adapter: Path, folder: Path) -> None:
    """Writes the base with a peft adapter merged in, in `base.save_dtype`, and with any tokenizer of the adapter."""
    has_tokenizer = any((adapter / name).exists() for name in ("tokenizer_config.json", "tokenizer.json"))
    module, weight_map = load_merged(replace(base, tokenizer=str(adapter)) if has_tokenizer else base, adapter)
    weights = dict(all_weights(module, _CPU))
    untied = any(
        not torch.equal(weights[first], weights[name]) for first, *others in weight_map.ties for name in others
    )
    if not untied:
        for name in (name for names in weight_map.ties for name in names[1:]):
            del weights[name]
    settings: dict[str, Any] = {"tie_word_embeddings": False} if untied else {}
    if (size := module.config.get_text_config().vocab_size) != weight_map.blank.config.get_text_config().vocab_size:
        settings["vocab_size"] = size
    write_folder(weight_map.as_stored(weights.items()), weight_map, folder, base.save_dtype, settings)


def _learned(module: Any) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | router_biases(module)


def _merged(checkpoint: Stored) -> tuple[Any, WeightMap]:
    module, adapters, weight_map = _load(checkpoint)
    return adapters.merge_and_unload() if adapters else module, weight_map


def _load(checkpoint: Stored) -> tuple[Any, Any, WeightMap]:
    model, storage = checkpoint.model, Storage(sharded=False)
    is_scalar = "model.score.weight" in storage.names(checkpoint.weights)
    kind: ModelKind = "masked" if model.masked else "causal"
    weight_map = MODEL_CLASSES["scalar" if is_scalar else kind].weight_map(model)
    if weight_map.random and model.lora.rank:
        raise UserError(
            f"{checkpoint.weights.parent} holds only adapters, and its base lacks {weight_map.random[0]}, which the "
            "run drew at random. Finish the run, and use its model/."
        )
    module = load_module(weight_map, _CPU, torch.float32)
    adapters = lora.add_adapters(module, model.lora) if model.lora.rank else None
    trained = {name: parameter.detach() for name, parameter in module.named_parameters() if parameter.requires_grad}
    routers = router_state(module, adapters is not None)  # which may have been frozen, and have biases
    storage.load({"model": {name: trained[name] for name in trained.keys() - routers.keys()}}, checkpoint.weights)
    storage.load_present(routers, checkpoint.weights)
    return module, adapters, weight_map
