"""What `model.lora.targets` names in a model, and the refusal of a target that adapts nothing."""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rlx.config.sections import LoraConfig
from rlx.errors import UserError, suggest
from rlx.models.routers import find_routers

log = logging.getLogger(__name__)

# peft refuses to adapt this layer in these families, since Mamba's fused kernel would pass its adapter by.
_MAMBA_FAMILIES, _MAMBA_OUTPUT = ("nemotron_h", "falcon_h1", "mamba", "mamba2", "falcon_mamba"), "out_proj"


def peft_targets(module: Any, config: LoraConfig) -> dict[str, Any]:
    """Return the targets as peft takes them: layers by their modules, and fused experts by their parameters."""
    if not config.targets and module.config.model_type in _MAMBA_FAMILIES:
        return {"target_modules": "all-linear", "exclude_modules": [_MAMBA_OUTPUT]}
    if not config.targets or not config.strict_targets:
        return {"target_modules": config.targets or "all-linear"}
    layers = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear | Conv1D | nn.Embedding)]
    routers = [name for name, router in find_routers(module).items() if hasattr(router, "weight")]
    convolutions = [name for name, layer in module.named_modules() if isinstance(layer, nn.Conv1d | nn.Conv2d)]
    modules, experts = [*layers, *routers, *convolutions], _fused_experts(module)
    for target in config.targets:
        if not _matching(target, [*modules, *experts]):
            raise _refusal(target, "names no layer that LoRA can adapt", likely_targets(module))
    # peft adapts a router that is no linear layer only by its parameter.
    bare = [name for name in routers if name not in layers]
    parameters = [target for target in config.targets if _matching(target, experts)]
    parameters += [f"{target}.weight" for target in config.targets if _matching(target, bare)]
    return {
        "target_modules": [target for target in config.targets if _matching(target, set(modules) - set(bare))],
        "target_parameters": parameters or None,
    }


def check_targets(module: Any, config: LoraConfig, run_on_text: Callable[[], object]) -> None:
    """Checks a model that has its adapters. Only a pass through it shows which of them can get a gradient."""
    adapted = _adapted(module)
    if not config.targets:
        if missed := [name for name in _fused_experts(module) if name not in adapted]:
            log.warning(
                "LoRA leaves this model's experts (%s) unadapted by default. To adapt them too, set "
                "model.lora.targets=[%s].",
                ", ".join(_last_parts(missed)),
                ",".join(_choices(module, _layers_that_run(module, run_on_text))),
            )
    elif config.strict_targets:
        running = _layers_that_run(module, run_on_text)
        for target in config.targets:
            names = _matching(target, adapted) + _matching(f"{target}.weight", adapted)  # peft's name for a router
            if not any(adapted[name] in running for name in names):
                reason = "names only layers that training on text never runs, such as those of a vision tower"
                raise _refusal(target, reason, _choices(module, running))


def likely_targets(module: Any) -> list[str]:
    """Return the names that would work, for a model that cannot run yet: those of its language model."""
    is_composite = module.config.get_text_config() is not module.config
    return _choices(module, set((module.get_decoder() if is_composite else module).modules()))


def plain_name(name: str) -> str:
    """Return the name that a module or a parameter has in a model without adapters."""
    return name.replace(".base_layer", "")


def _adapted(module: Any) -> dict[str, nn.Module]:
    """Returns peft's layers, by the plain name of the module or the parameter that each adapts."""
    return {
        plain_name(f"{name}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else name): layer
        for name, layer in module.named_modules()
        if hasattr(layer, "get_delta_weight")
    }


def _fused_experts(module: Any) -> dict[str, nn.Module]:
    """Return the parameters that stack a matrix for each expert, with their owners."""
    return {
        plain_name(f"{path}.{name}"): layer
        for path, layer in module.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if parameter.ndim == 3 and "expert" in f"{path} {type(layer).__name__}".lower()
    }


def _layers_that_run(module: Any, run_on_text: Callable[[], object]) -> set[nn.Module]:
    # Where each expert is a module, a short text reaches only some of them.
    running = {layer for name, layer in module.named_modules() if ".experts." in name}
    with ExitStack() as hooks:
        for layer in module.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda called, _: running.add(called)))
        run_on_text()
    return running


def _choices(module: Any, running: Collection[nn.Module]) -> list[str]:
    """Return the short names of the matrices inside the model that training can adapt."""
    linears = {
        plain_name(name): layer
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and ".lora_" not in name
        and layer is not module.get_output_embeddings()
        and not (name.endswith(_MAMBA_OUTPUT) and module.config.model_type in _MAMBA_FAMILIES)
    }
    return _last_parts(name for name, layer in (linears | _fused_experts(module)).items() if layer in running)


def _refusal(target: str, reason: str, choices: list[str]) -> UserError:
    advice = suggest(target, choices)
    if advice.startswith("Did you mean"):
        advice += f" Choose from: {', '.join(choices)}."
    return UserError(f"model.lora.targets: {target} adapts nothing, since it {reason}. {advice}")


def _matching(target: str, names: Iterable[str]) -> list[str]:
    """As in peft, a target is the end of a dotted name."""
    return [name for name in names if f".{name}".endswith(f".{target}")]


def _last_parts(names: Iterable[str]) -> list[str]:
    """A layer that has only a number goes with its parent's name."""
    paths = (name.split(".") for name in names)
    return list(dict.fromkeys(".".join(path[-2:] if path[-1].isdigit() else path[-1:]) for path in paths))
