"""Puts Automodel's own decoder into a transformers model, under transformers' names for the weights.

So optimizers, checkpoints, engines and the export see the same parameters as under any other backend. The routers, the
recurrent mixers and the rotary frequencies stay transformers': rlx replays and forks them there for every backend.
"""

import copy
import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from rlx.config.policies import AUTOMODEL_DECODERS
from rlx.errors import first_line
from rlx.models.attention import Attend, LayerOptions
from rlx.policy.parameters import local

# Automodel's names for the modules that transformers calls otherwise.
_MODULE_NAMES = {"embeddings": "embed_tokens", "norm_f": "norm", "shared_expert": "shared_experts", "router": "gate"}
# Automodel's names for the experts' matrices, which it lays out as [experts, in, out].
_MATRIX_NAMES = {"gate_up_proj": "gate_and_up_projs", "up_proj": "gate_and_up_projs", "down_proj": "down_projs"}

_attend: ContextVar[Attend] = ContextVar("attend")


class DecoderMismatchError(Exception):
    """Automodel's decoder is not the model that transformers makes of this config. The message says why."""


def no_place_reason(module: Any) -> str | None:
    """Says why the class of this module cannot hold Automodel's decoder, if it cannot."""
    if not type(module).__module__.startswith("transformers.models."):
        return "the model comes with its own code, which model.trust_remote_code chooses"
    if module.get_decoder() is not module.base_model:
        return "this class runs it beside a vision tower"
    return None


def replace_decoder(module: Any, backend: dict[str, Any], dtype: torch.dtype) -> None:
    """The new decoder takes over the parameters of the old one. `backend` has options of Automodel's BackendConfig."""
    original = module.get_decoder()
    decoder = _build(original.config, backend, dtype)
    _take_frequencies(decoder, original)
    # Automodel's embeddings give the pad token a gradient, and its Qwen3-Next scales by w and not 1 + w at the end.
    decoder.embed_tokens = original.get_input_embeddings()
    decoder.norm = original.norm_f if hasattr(original, "norm_f") else original.norm
    _take_over(decoder, original)
    if differing := decoder.state_dict().keys() ^ original.state_dict().keys():
        raise DecoderMismatchError(f"only one of it and transformers' class has {min(differing)}")
    decoder.forward = partial(_run_decoder, decoder.forward)
    decoder.get_input_embeddings = lambda: decoder.embed_tokens
    [name] = (name for name, part in module.named_modules() if part is original)
    module.set_submodule(name, decoder.eval())
    module.get_input_embeddings = decoder.get_input_embeddings
    module._no_split_modules = {type(layer).__name__ for layer in decoder.layers.children()}


def expert_stacks(module: nn.Module) -> list[nn.Module]:
    from nemo_automodel.components.moe.layers import MoE

    return [part.experts for part in module.modules() if isinstance(part, MoE)]


def _build(config: Any, backend: dict[str, Any], dtype: torch.dtype) -> Any:
    """Builds it on the meta device, with torch's linear layers and norms, whose parameters are plain ones."""
    from nemo_automodel.components.models.common import BackendConfig

    package, name = AUTOMODEL_DECODERS[config.model_type]
    decoder_class = getattr(importlib.import_module(f"nemo_automodel.components.models.{package}.model"), name)
    attention = "flex" if config.model_type == "gpt_oss" else "sdpa"  # only the former is handed the sinks
    settings = BackendConfig(attn=attention, linear="torch", rms_norm="torch", rope_fusion=False, **backend)
    config = copy.deepcopy(config)
    config.dtype, config.residual_in_fp32 = dtype, False
    try:
        # Some decoders note the current GPU for frequencies that rlx replaces, and a CPU has none.
        with torch.device("meta"), mock.patch.object(torch.cuda, "current_device", lambda: 0):
            return decoder_class(config, settings)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DecoderMismatchError(f"it cannot be built from this config ({first_line(error)})") from None


def _take_frequencies(decoder: Any, original: Any) -> None:
    """Automodel takes any scaling for YaRN, and the check at load is too short to show a low frequency that is off."""
    rotary = getattr(original, "rotary_emb", None)
    if rotary is None:
        return
    if rotary.rope_type in ("dynamic", "longrope"):
        raise DecoderMismatchError(f"it lacks the {rotary.rope_type} scaling of positions")
    if not hasattr(decoder, "rotary_emb"):  # latent attention rotates complex numbers of length 1
        if rotary.attention_scaling != 1:
            raise DecoderMismatchError("it lacks the attention factor of this scaling of positions")
        setattr(decoder, "freqs_cis" if hasattr(decoder, "freqs_cis") else "freqs", rotary.inv_freq)
    elif isinstance(decoder.rotary_emb, type(rotary)):
        decoder.rotary_emb = rotary
    else:
        decoder.rotary_emb._compute_concentration_and_inv_freq = lambda: (rotary.attention_scaling, rotary.inv_freq)


def _take_over(part: Any, original: Any) -> None:
    """Gives a part of Automodel's decoder the parameters and the names of the same part of transformers'."""
    for name, parameter in original.named_parameters(recurse=False):
        if getattr(getattr(part, name, None), "shape", None) != parameter.shape:
            raise DecoderMismatchError(f"its {type(part).__name__} has no {name} of shape {list(parameter.shape)}")
        setattr(part, name, parameter)
    for name, buffer in original.named_buffers(recurse=False):
        part.register_buffer(name, buffer)
    if hasattr(part, "attn_func"):
        part.attn_func = partial(_attention, original.scaling, getattr(original, "sliding_window", None))
    for name, child in original.named_children():
        if next(child.parameters(), None) is None:
            continue
        counterpart = _renamed_child(part, name)
        if name == "experts":
            _take_experts(counterpart, child)
        elif name in ("gate", "router"):
            setattr(part, name, child)
            part.forward = partial(_with_attributes, part, partial(_as_gate, child, part), part.forward)
        elif any(isinstance(layer, nn.Conv1d) for layer in child.children()):
            setattr(part, name, child)
            child.register_forward_pre_hook(_only_hidden_states, with_kwargs=True)
        else:
            _take_over(counterpart, child)


def _renamed_child(part: nn.Module, name: str) -> nn.Module:
    """Returns the child that transformers gives this name. Automodel's code still finds it under the old one.

    It becomes the last child, so that all end up in transformers' order: a model's dtype is its first parameter's.
    """
    children = dict(part.named_children())
    old_name = name if name in children else _MODULE_NAMES.get(name, name)
    if old_name not in children:
        raise DecoderMismatchError(f"its {type(part).__name__} has no {name}")
    delattr(part, old_name)
    part.add_module(name, children[old_name])
    if old_name not in (name, "gate"):  # `_as_gate` supplies the latter
        vars(part)[old_name] = children[old_name]
    return children[old_name]


def _take_experts(stack: Any, original: Any) -> None:
    # GLM's weigh an expert's output and not its hidden units, which differs only in rounding. Without DeepEP, the ranks
    # would then sum a row for each of a token's experts, and not one for the token.
    stack.config.apply_router_weight_after_down = False
    matrices = {}
    for name, parameter in original.named_parameters():
        old_name = _MATRIX_NAMES.get(name, name)
        if old_name not in dict(stack.named_parameters()):
            raise DecoderMismatchError(f"its {type(stack).__name__} has no {old_name}")
        delattr(stack, old_name)
        setattr(stack, name, parameter)
        if name in _MATRIX_NAMES:
            matrices[old_name] = name

    def views() -> dict[str, Tensor]:
        found = {old_name: getattr(stack, name) for old_name, name in matrices.items()}
        return found if original.is_transposed else {name: matrix.mT for name, matrix in found.items()}

    stack.forward = partial(_run_experts, stack, partial(_with_attributes, stack, views, stack.forward))


def _with_attributes(
    part: nn.Module, attributes: Callable[[], dict[str, Any]], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Runs a forward pass that finds these attributes, which are not registered as parameters or modules."""
    lent = attributes()
    vars(part).update(lent)
    try:
        return forward(*args, **kwargs)
    finally:
        for name in lent:
            del vars(part)[name]


def _as_gate(router: nn.Module, block: nn.Module) -> dict[str, Any]:
    def gate(hidden: Tensor, *_: Any) -> tuple[Tensor, Tensor, None]:
        _logits, weights, chosen = router(hidden, *block.buffers(recurse=False))  # MiniMax keeps the bias beside it
        return weights.float(), chosen, None

    return {"gate": gate}


def _run_experts(stack: Any, forward: Callable[..., Tensor], hidden: Tensor, *routing: Tensor) -> Tensor:
    """The check at load widens all arithmetic to float32, which DeepEP and the compiled activations do not take."""
    with torch._C.DisableTorchFunction():
        output = forward(hidden.to(stack.down_proj.dtype), *routing).to(hidden.dtype)
    # Where its experts got no tokens, Automodel passes over their biases, and FSDP needs the same gradients everywhere.
    biases = [parameter for name, parameter in stack.named_parameters() if name not in _MATRIX_NAMES]
    return sum((0 * local(bias).sum() for bias in biases), output)


def _only_hidden_states(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Automodel's layers hand a mixer the bounds of packed sequences, which it learns from rlx."""
    return (args[0] if args else kwargs["hidden_states"],), {}


def _run_decoder(
    forward: Callable[..., Any], *, input_ids: Tensor, position_ids: Tensor, attend: Attend, use_cache: bool
) -> BaseModelOutputWithPast:
    token = _attend.set(attend)
    try:
        output = forward(input_ids, position_ids=position_ids)
    finally:
        _attend.reset(token)
    return BaseModelOutputWithPast(last_hidden_state=getattr(output, "last_hidden_state", output))


def _attention(
    scale: float,
    window: int | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /,
    sink_weights: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Takes and returns [1, heads, tokens, dim], as Automodel expects."""
    query = query[0].to(value.dtype).unflatten(0, (key.shape[1], -1))
    output = _attend.get()(query, key[0].to(value.dtype), value[0], LayerOptions(scale, window, sinks=sink_weights))
    return output.to(value.dtype).flatten(0, 1)[None]
