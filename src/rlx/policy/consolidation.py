"""From checkpoints to a model that `from_pretrained` reads, in this process and on its CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, failed_write
from rlx.models import pretrained
from rlx.models.base import Model
from rlx.models.causal_lm import CausalLM
from rlx.models.masked_lm import MaskedLM
from rlx.models.scalar_lm import ScalarLM
from rlx.policy import lora
from rlx.policy.export import export
from rlx.policy.storage import Storage

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Stored:
    weights: Path
    model: ModelConfig  # that its run started from, which supplies all that was not trained


def write_model(checkpoints: Sequence[Stored], folder: Path, dtype: str = "float32") -> None:
    """The mean of their weights. Adapters are merged first, since a mean of products is no product of means."""
    total = _merged(checkpoints[0])
    with torch.no_grad():
        for checkpoint in checkpoints[1:]:
            own = dict(_merged(checkpoint).named_parameters())
            if {name: p.shape for name, p in own.items()} != {name: p.shape for name, p in total.named_parameters()}:
                raise UserError(
                    f"{checkpoint.weights.parent} holds another kind of model than the first. Leave it out."
                )
            for name, parameter in total.named_parameters():
                parameter += own.pop(name)
        for parameter in total.parameters():
            parameter /= len(checkpoints)
    export(total.to(getattr(torch, dtype)), None, _CPU, folder)
    pretrained.load_tokenizer(checkpoints[0].model).save_pretrained(folder)


def write_adapter(checkpoint: Stored, folder: Path, dtype: str = "float32") -> None:
    try:
        _load(checkpoint)[1].to(getattr(torch, dtype)).save_pretrained(folder, save_embedding_layers=False)
    except SafetensorError as error:
        raise failed_write(error) from None
    pretrained.load_tokenizer(checkpoint.model).save_pretrained(folder)


def _merged(checkpoint: Stored) -> Any:
    module, adapters = _load(checkpoint)
    return adapters.merge_and_unload() if adapters else module


def _load(checkpoint: Stored) -> tuple[Any, Any]:
    model, storage = checkpoint.model, Storage(sharded=False)
    is_scalar = "model.score.weight" in storage.names(checkpoint.weights)
    kind: type[Model] = ScalarLM if is_scalar else MaskedLM if model.masked else CausalLM
    module = kind.load(model, _CPU, torch.float32)
    adapters = lora.add_adapters(module, model.lora) if model.lora.rank else None
    trained = {name: parameter.detach() for name, parameter in module.named_parameters() if parameter.requires_grad}
    storage.load({"model": trained}, checkpoint.weights)
    return module, adapters
