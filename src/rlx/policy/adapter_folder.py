"""peft's folders: writes adapters that fit the class of the model that came in, and merges such a folder."""

import json
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, failed_write, first_line
from rlx.models import download, pretrained
from rlx.models.base import load_module
from rlx.models.causal_lm import CausalLM
from rlx.models.masked_lm import MaskedLM
from rlx.models.scalar_lm import ScalarLM
from rlx.models.weight_map import WeightMap

_PREFIX = "base_model.model."  # of each name in an adapter's file
_ADAPTED_MODULE = re.compile(rf"^{re.escape(_PREFIX)}(.+?)(?=(\.base_layer)*\.lora_)")


def write_adapter_folder(adapters: Any, weight_map: WeightMap, folder: Path) -> None:
    """rlx may have trained only the text model of the class that came in, whose modules have other names there.

    The file then has each tensor under both names, since people load such a checkpoint as either class, and peft
    leaves a model unadapted if the names do not fit.
    """
    model, config_path = weight_map.stored.model, folder / "adapter_config.json"
    settings = adapters.peft_config["default"]
    settings.base_model_name_or_path = download.hub_id(model.name)
    settings.revision = download.hub_commit(model.name) or model.revision
    try:
        adapters.save_pretrained(folder, save_embedding_layers=False)
        if not (original := _original_class(weight_map)):
            return
        modules = _module_names(weight_map, original)
        tensors, adapted = {}, set()
        path = folder / "adapter_model.safetensors"
        for name, tensor in load_file(path).items():
            match = _ADAPTED_MODULE.match(name)
            assert match is not None
            adapted.add(modules[match[1]])
            for key in (name, _PREFIX + modules[match[1]] + name[match.end() :]):
                tensors[key] = tensor.clone()
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise failed_write(error) from None
    # A target is the end of a name. Each loses the part that differs between the classes, so that it fits both.
    config = json.loads(config_path.read_bytes())
    for key in ("target_modules", "target_parameters"):
        if isinstance(config.get(key), list):
            config[key] = sorted({_shared_ending(target, modules) for target in config[key]})
    if isinstance(targets := config.get("target_modules"), list):
        endings = tuple(f".{target}" for target in targets)
        matched = [name for name, _ in original.blank.named_modules() if f".{name}".endswith(endings)]
        config["exclude_modules"] = [name for name in matched if name not in adapted] or None  # in the towers
    config_path.write_text(json.dumps(config, indent=2, sort_keys=True), encoding="utf-8")


def load_merged(base: ModelConfig, adapter: Path) -> tuple[Any, WeightMap]:
    """Loads the base in float32 on the CPU, with that adapter merged in. No weights of the result are tied."""
    import peft

    # peft warns of keys that do not fit, which are refused here, and of tied weights, which are untied.
    warnings.filterwarnings("ignore", "Found (missing|unexpected) adapter keys|.*tie_word_embeddings", module="peft")

    try:
        settings = peft.PeftConfig.from_pretrained(str(adapter))
        tensors = peft.load_peft_weights(str(adapter), device="cpu")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UserError(f"The adapter {adapter} cannot be read: {first_line(error)}") from None
    unmergeable = (
        f"The adapter {adapter} is of a kind ({settings.peft_type.value}) that cannot be merged into the weights"
    )
    if settings.is_prompt_learning or settings.is_adaption_prompt or getattr(settings, "layer_replication", None):
        raise UserError(f"{unmergeable}. Name its base model, or a LoRA adapter.")
    weight_map = _class_of(base, settings, [name.removeprefix(_PREFIX) for name in tensors])
    module = load_module(weight_map, torch.device("cpu"), torch.float32)
    mismatch = f"The adapter {adapter} does not fit {weight_map.stored.name}"
    remedy = "Name an intact adapter, and the base model that it was trained on."
    for name in weight_map.added:
        if not any(key.replace(".base_layer", "").endswith(f".{name}") for key in tensors):
            raise UserError(f"{mismatch}: neither has the head {name}, which would stay random. {remedy}")
    _resize_embeddings(module, tensors, f"{mismatch}: it adds tokens")
    settings.base_model_name_or_path = module.name_or_path  # or peft warns that the base has moved
    try:
        wrapper = peft.get_peft_model(module, settings)
        report = wrapper.load_adapter(str(adapter), "default", torch_device="cpu")
    except KeyError as error:
        raise UserError(f"{mismatch}: it lacks {error.args[0]}. {remedy}") from None
    except (ValueError, RuntimeError) as error:
        first_lines = " ".join(str(error).splitlines()[:2])
        raise UserError(f"{mismatch}: {' '.join(first_lines.split())} {remedy}") from None
    for names, fault in (
        (_left_over(report.unexpected_keys, tensors), "nothing there takes"),
        (report.missing_keys, "it lacks"),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{mismatch}: {fault} {names[0].replace('.default', '')}{more}. {remedy}")
    _untie(wrapper)
    try:
        return wrapper.merge_and_unload(safe_merge=True), weight_map
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise UserError(f"{unmergeable}: {first_line(error)} Name its base model.") from None


def _left_over(unexpected: list[str], tensors: dict[str, Tensor]) -> list[str]:
    """Returns the keys that peft did not load, but for those that are a second name of a tensor that it did."""
    unplaced = {key.replace(".default", ""): key for key in unexpected}
    loaded = defaultdict(list)
    for name, tensor in tensors.items():
        if name not in unplaced:
            loaded[_ending(name)].append(tensor)
    return [
        key
        for name, key in unplaced.items()
        if name not in tensors or not any(torch.equal(tensors[name], twin) for twin in loaded[_ending(name)])
    ]


def _ending(name: str) -> str:
    """Returns a name from its layer's number on, which a multimodal class and its text model share."""
    return match[0] if (match := re.search(r"\.\d+\..*", name)) else ".".join(name.split(".")[-2:])


def _resize_embeddings(module: Any, tensors: dict[str, Tensor], mismatch: str) -> None:
    """An adapter that was trained with added tokens holds the embedding and the head whole, in their new size."""
    names = {layer: name for name, layer in module.named_modules()}
    layers = [layer for layer in (module.get_input_embeddings(), module.get_output_embeddings()) if layer is not None]
    plain = {name.replace(".base_layer", ""): tensor for name, tensor in tensors.items()}
    saved = [plain.get(f"{_PREFIX}{names[layer]}.weight") for layer in layers]
    sizes = {len(tensor) for tensor in saved if tensor is not None} - {len(layers[0].weight)}
    if not sizes:
        return
    if any(tensor is None for tensor in saved) and layers[0].weight is not layers[-1].weight:
        raise UserError(
            f"{mismatch}, and lacks their rows of the embedding or of the head. "
            "Save it with save_embedding_layers=True."
        )
    module.resize_token_embeddings(max(sizes), mean_resizing=False)


def _class_of(base: ModelConfig, settings: Any, names: list[str]) -> WeightMap:
    """Return the map for the class that the adapter was made on, which has the most of the modules that it names."""
    config = pretrained.load_config(base)
    if settings.task_type == "SEQ_CLS" or pretrained.has_architecture(config, "ForSequenceClassification"):
        return ScalarLM.weight_map(base)
    trained = (MaskedLM if base.masked or pretrained.has_architecture(config, "ForMaskedLM") else CausalLM).weight_map(
        base
    )

    def known_parts(weight_map: WeightMap) -> int:
        modules = dict(weight_map.blank.named_modules())
        return sum(name[: dot.start()] in modules for name in names for dot in re.finditer(r"\.", name))

    original = _original_class(trained)
    return original if original and known_parts(original) > known_parts(trained) else trained


def _original_class(weight_map: WeightMap) -> WeightMap | None:
    """Return the map for the multimodal class of the checkpoint, if `weight_map` is for its text model alone."""
    with weight_map.stored.settings() as model:
        config = pretrained.load_config(model)
    if type(config) is type(weight_map.blank.config) or not config.architectures:
        return None
    if not (original := getattr(transformers, config.architectures[0], None)):
        return None
    with torch.device("meta"):
        blank = original(config)
    towers = blank.state_dict().keys()  # a checkpoint that has lost them still trains
    return WeightMap(blank, weight_map.stored, may_add=towers)


def _module_names(weight_map: WeightMap, original: WeightMap) -> dict[str, str]:
    """Return, for each module that has weights, its name in the original class."""
    theirs = {source.tensors[0]: source.weights for source in original.sources.values()}
    return {
        name.rpartition(".")[0]: other.rpartition(".")[0]
        for source in weight_map.sources.values()
        for name, other in zip(source.weights, theirs[source.tensors[0]], strict=True)
    }


def _shared_ending(target: str, modules: dict[str, str]) -> str:
    module = target if target in modules else target.rpartition(".")[0]  # a target may be a parameter
    renamed = modules.get(module, module) + target.removeprefix(module)
    while not f".{renamed}".endswith(f".{target}"):
        target = target.partition(".")[2]
    return target


def _untie(module: torch.nn.Module) -> None:
    """An adapter of the embedding must not change the head that is tied to it, nor the other way round."""
    seen = set()
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if parameter.data_ptr() in seen:
                setattr(owner, name, torch.nn.Parameter(parameter.detach().clone()))
            seen.add(parameter.data_ptr())
