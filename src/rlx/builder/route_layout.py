"""Finds out, before any weight is loaded, how to read the routes that vLLM or SGLang will report for a model."""

from rlx.config.memory.shape import ModelShape
from rlx.config.router_replay import dense_model_problem
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.generation.route_layout import RouteLayout
from rlx.models.causal_lm import CausalLM
from rlx.models.routers import find_routers


def route_layout(model: ModelConfig) -> RouteLayout:
    blank = CausalLM.blank(model)
    if not (routers := find_routers(blank)):
        raise UserError(dense_model_problem(model.name))
    # A router's name holds the number of its layer, as in model.layers.3.mlp.gate.
    layers = [int(part) for name in routers for part in name.split(".") if part.isdigit()]
    shape = ModelShape.of(blank.config.to_dict())
    if not (shape and shape.experts_per_token and len(set(layers)) == len(layers) == len(routers)):
        raise UserError(
            f"policy.router_replay cannot tell how an engine lays out the routes of {type(blank).__name__}. Remove "
            "it, or choose generation=torch."
        )
    weights = [each for name, each in next(iter(routers.values())).named_parameters() if name.endswith("weight")]
    return RouteLayout(shape.layers, tuple(layers), len(weights[-1]), shape.experts_per_token)
