"""LoRA through peft. Everything outside the policy sees plain weights with the adapters merged in."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlx.config.sections import LoraConfig
from rlx.errors import UserError, first_line
from rlx.policy.lora_targets import likely_targets, peft_targets, plain_name
from rlx.policy.parameters import full_tensor, replaced, slots


def add_adapters(module: Any, config: LoraConfig) -> Any:
    """Freeze `module` and put adapters into it, in place. Returns peft's wrapper, which can save them."""
    import peft
    from transformers.pytorch_utils import Conv1D

    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in module.modules()),
        task_type="CAUSAL_LM" if hasattr(module, "prepare_inputs_for_generation") else None,
        **peft_targets(module, config),
    )
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    try:
        wrapper = peft.get_peft_model(module, settings)
    except ValueError as error:
        raise UserError(
            f"peft cannot adapt model.lora.targets=[{','.join(config.targets)}]: {first_line(error)} "
            f"Choose from: {', '.join(likely_targets(module))}."
        ) from None
    is_tied = head is not None and embedding.weight is head.weight
    if is_tied and (embedding, head) != (module.get_input_embeddings(), module.get_output_embeddings()):
        raise UserError("model.lora.targets names the embedding or the head, which this model ties. Remove it.")
    return wrapper.eval()


def plain_weights(
    module: Any, device: torch.device, dtype_of: Callable[[str], torch.dtype], frozen_too: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the full tensors that training changes, under the names of a model without adapters."""
    merged = set()
    for name, layer in module.named_modules():
        if hasattr(layer, "get_delta_weight"):
            parameter = getattr(layer, "parameter_name", "weight")  # fused experts are adapted by parameter
            with replaced(slots(layer), lambda _, tensor: full_tensor(tensor, device)):
                # A new tensor: merging in place could not be undone exactly.
                weight = getattr(layer.get_base_layer(), parameter) + layer.get_delta_weight("default")
            name = f"{plain_name(name)}.{parameter}"
            merged.add(name)
            yield name, weight.to(dtype_of(name))
    for name, tensor in module.named_parameters():
        plain = plain_name(name)
        if (frozen_too or tensor.requires_grad) and "lora_" not in name and plain not in merged:
            yield plain, full_tensor(tensor, device, dtype_of(plain))


def plain_buffers(module: Any, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Yields the buffers that a checkpoint holds, such as a router's bias, named as in a model without adapters."""
    persistent = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        if name in persistent:
            yield plain_name(name), full_tensor(buffer, device)
