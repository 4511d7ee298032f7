"""Which models `policy=megatron` builds itself, and how it spreads their layers over a pipeline."""

from collections.abc import Iterator
from typing import Any

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "glm4_moe", "deepseek_v3", "qwen3_5", "qwen3_5_moe")
BIASED_FAMILIES = ("glm4_moe", "deepseek_v3")  # whose routers score by a sigmoid, and choose with a bias

_ROUTING_OPTIONS = (
    *("moe_router_", "moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_expert_capacity_factor"),
    *("moe_enable_routing_replay", "moe_virtual_expert_load_balance"),
)
_OF_LOGITS_OR_PADDING = ("moe_router_dtype", "moe_router_force_", "moe_router_padding_")


def family_of(model: dict[str, Any]) -> str:
    """Return the family of a config.json. The text model of a multimodal family goes by that family's name."""
    return str(model.get("model_type")).removesuffix("_text")


def unsupported_features(model: dict[str, Any]) -> Iterator[str]:
    """Yield what a model of one of the `FAMILIES` has, and rlx's Megatron model lacks."""
    biases_only_in_inputs = family_of(model) in ("qwen2", "glm4_moe", "mixtral")
    if model.get("mlp_bias") or (model.get("attention_bias") and not biases_only_in_inputs):
        yield "biases in its output or MLP matrices"
    rope = model.get("rope_scaling") or model.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
        yield "positions that depend on the length"
    if (activation := model.get("hidden_act", "silu")) != "silu":
        yield f"the activation {activation}"


def routing_options(options: dict[str, Any]) -> list[str]:
    """Return those options of Megatron's config that take effect only where its own routers choose the experts."""
    return [
        name for name in options if name.startswith(_ROUTING_OPTIONS) and not name.startswith(_OF_LOGITS_OR_PADDING)
    ]


def stage_sizes(layers: int, stages: int, first: int | None, last: int | None) -> list[int] | None:
    """Return the number of layers on each stage, or None if some stage would have none or some layer no stage.

    The stages whose size is not given share the rest. Those in the middle take any odd layers first, since the two at
    the ends also hold the embedding and the head.
    """
    sizes = {stage: size for stage, size in ((0, first), (stages - 1, last)) if size}
    free = sorted(set(range(stages)) - sizes.keys(), key=lambda stage: (stage == stages - 1, stage == 0, stage))
    rest = layers - sum(sizes.values())
    if rest < len(free) or (rest and not free):
        return None
    for place, stage in enumerate(free):
        sizes[stage] = rest // len(free) + (1 if place < rest % len(free) else 0)
    return [sizes[stage] for stage in range(stages)]
