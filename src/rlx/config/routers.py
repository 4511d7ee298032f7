"""This module checks and describes the keys that train a mixture's routers. router_replay.py has those of replay."""

import logging
from collections.abc import Iterator

from rlx.config.experts import may_have_experts
from rlx.config.memory.lookup import read_config
from rlx.config.memory.shape import ModelShape
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig

log = logging.getLogger(__name__)


def has_experts(model: ModelConfig) -> bool | None:
    """Return whether the model is a mixture of experts, or None if this machine cannot tell without loading it."""
    config = read_config(model)
    if config is None:
        return None
    if not may_have_experts(config):
        return False
    shape = ModelShape.of(config)
    # The dense models of some families keep their keys for experts, and have no layer that uses them.
    return bool(shape.expert_parameters) if shape and shape.experts_per_token else None


def balancing_problems(config: Config) -> Iterator[str]:
    policy, model = config.policy, config.model
    keys = [f"policy.{name}" for name in ("router_bias_rate", "router_balance_coef") if getattr(policy, name)]
    if not keys or not config.algorithm.trains:
        return
    if has_experts(model) is False:
        for key in keys:
            yield f"{key} is for a mixture of experts, and model.name={model.name} has no router. Remove it."
    elif model.masked:
        for key in keys:
            yield f"{key} counts each token once, and a masked model routes it anew in every pass. Remove it."
    elif policy.router_bias_rate and model.lora.rank:
        yield (
            "policy.router_bias_rate moves a buffer that an adapter cannot hold. Set model.lora.rank=0, or even the "
            "load with policy.router_balance_coef."
        )


def warn_of_idle_freezing(config: Config) -> None:
    """Call this once the model is on this machine. The check of the config cannot see one that is still on the hub."""
    if config.policy.freeze_router and has_experts(config.model) is False:
        log.warning("The model has no router for policy.freeze_router to freeze.")


def describe_routers(config: Config) -> str:
    """Return the plan's line for a model that is known to have experts, or that the keys take to have them."""
    policy = config.policy
    if not config.algorithm.trains or not (has_experts(config.model) or policy.keys_that_need_routes):
        return ""
    training = "trained only where LoRA adapts them" if config.model.lora.rank else "trained"
    parts = ["frozen" if config.freezes_router else training]
    parts.append("in float32" if config.model.router_dtype == "float32" else "in the model's dtype")
    if policy.router_bias_rate:
        parts.append(f"bias rate {policy.router_bias_rate:g}")
    if policy.router_balance_coef:
        parts.append(f"balancing loss {policy.router_balance_coef:g}")
    return ", ".join(parts)
