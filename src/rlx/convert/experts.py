"""This module translates the keys for mixtures of experts.

NeMo-RL's base configs set them for every model, and rlx refuses some for a model that they cannot act on. So the
model's family is read from its config.json where that is at hand, and otherwise from its name and the layout.
"""

import re

from rlx.config.memory.lookup import read_config
from rlx.config.routers import has_experts
from rlx.config.sections import ModelConfig
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

_MEGATRON, _DTENSOR = "policy.megatron_cfg", "policy.dtensor_cfg"
_NEMOTRON_H = r"nemotron.(h\b|nano.*v2|3)"
_BIASED = r"nemotron.3|deepseek.(v3|r1(?!.*(distill|qwen)))|glm.(4\.[5-9]|5)|moonlight|kimi|minimax"
_UNBIASED = r"qwen|mixtral|gpt.oss|olmoe|granite"
_HAS_EXPERTS = r"\d+b.?a\d|\dx\d+b|moe|gpt.oss|deepseek.v\d|glm.(4\.[5-9]|5)|moonlight|kimi|minimax"


def is_nemotron_h(recipe: Recipe) -> bool:
    config = read_config(_model(recipe))
    return config.get("model_type") == "nemotron_h" if config else _is_named(recipe, _NEMOTRON_H)


def translate(source: Source, recipe: Recipe) -> None:
    is_megatron = source.peek(f"{_MEGATRON}.enabled", False)
    key = f"{_MEGATRON}.expert_model_parallel_size" if is_megatron else f"{_DTENSOR}.expert_parallel_size"
    ranks, replay = source.take(key, 1), source.take("policy.router_replay.enabled", False)
    frozen = source.take(f"{_MEGATRON}.freeze_moe_router", False) and is_megatron
    rate = source.take(f"{_MEGATRON}.moe_router_bias_update_rate", 0) if is_megatron else 0
    balancing = source.take(f"{_MEGATRON}.moe_router_load_balancing_type", "none") if is_megatron else "none"
    coefficient = source.take(f"{_MEGATRON}.moe_aux_loss_coeff", 0)
    dtype = source.take(f"{_MEGATRON}.moe_router_dtype") if is_megatron else None

    known = has_experts(_model(recipe))
    if not (ranks > 1 or replay or _is_named(recipe, _HAS_EXPERTS) if known is None else known):
        if rate or balancing != "none":
            recipe.unchecked.append("The model is taken to have no experts, so the keys for routers are left out.")
        return
    recipe.set("policy", expert_parallel=ranks, router_replay=replay, freeze_router=None if frozen else False)
    if ranks > 1 and recipe.choices["policy"] != "megatron" and (size := recipe.values["policy.tensor_parallel"]) > 1:
        recipe.leave("tensor_parallel_size", size, "policy=fsdp splits the experts or the matrices, and not both.")
        recipe.set("policy", tensor_parallel=1, sequence_parallel=False)
    if dtype != "fp32":
        theirs = "float64" if dtype == "fp64" else "the precision that the model's code gives them"
        recipe.differences.append(f"The routers compute in float32, where NeMo-RL's do in {theirs}.")
    if rate:
        _bias(source, recipe, rate)
    if balancing != "none":
        _balancing_loss(recipe, balancing, coefficient)


def _bias(source: Source, recipe: Recipe, rate: float) -> None:
    key = f"{_MEGATRON}.moe_router_bias_update_rate"
    is_declared = source.take(f"{_MEGATRON}.moe_router_enable_expert_bias")  # also in configs of models without one
    if recipe.values.get("model.lora.rank"):
        recipe.leave(key, rate, "an adapter cannot hold a router's bias.")
    elif _is_named(recipe, _BIASED) or (is_declared and not _is_named(recipe, _UNBIASED)):
        recipe.set("policy", router_bias_rate=rate)
    else:
        recipe.leave(key, rate, "the routers are taken to have no bias. If they have, set policy.router_bias_rate.")


def _balancing_loss(recipe: Recipe, kind: object, coefficient: object) -> None:
    if kind not in ("aux_loss", "seq_aux_loss", "global_aux_loss") or not coefficient:
        reason = "rlx's balancing loss needs its weight, in policy.router_balance_coef."
        recipe.leave(f"{_MEGATRON}.moe_router_load_balancing_type", kind, reason)
        return
    recipe.set("policy", router_balance_coef=coefficient)
    if kind != "seq_aux_loss":
        recipe.differences.append(f"The load is balanced within each sequence, where {kind} takes a whole batch.")


def _model(recipe: Recipe) -> ModelConfig:
    return ModelConfig(recipe.values["model.name"])


def _is_named(recipe: Recipe, pattern: str) -> bool:
    return bool(re.search(pattern, recipe.values["model.name"], re.IGNORECASE))
