"""This module reads from a model's config.json whether it has experts, and how many."""

from collections.abc import Mapping
from typing import Any

EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def count_experts(model: Mapping[str, Any]) -> int:
    """Return the routed experts in a layer, or 0 if the config has none of the usual keys for that number."""
    return next((model[key] for key in EXPERT_COUNT_KEYS if model.get(key) and isinstance(model[key], int)), 0)


def may_have_experts(section: Mapping[str, Any]) -> bool:
    """Families name their sizes in many ways, so a model that this lets pass is checked again when the run starts."""
    return any(
        may_have_experts(value) if isinstance(value, dict) else value and ("expert" in key or "moe" in key)
        for key, value in section.items()
    )
