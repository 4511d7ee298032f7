"""This module checks `policy.router_replay` against the algorithm, the model and the engine."""

from collections.abc import Iterator

from rlx.config.experts import may_have_experts
from rlx.config.memory.lookup import read_config
from rlx.config.schema import Config


def replay_problems(config: Config) -> Iterator[str]:
    """An evaluation of a recipe that sets the key is not refused. It asks for no routes."""
    if not (config.policy.router_replay and config.algorithm.trains):
        return
    generation, needs = config.generation, "policy.router_replay needs the experts that the sampler chose"
    if not config.algorithm.samples:
        yield f"{needs}, and algorithm={config.algorithm.name} trains on answers that were not sampled. Remove it."
    elif config.model.masked:
        yield f"{needs}, and a masked model routes each token anew in every pass. Remove it."
    elif not generation.returns_routes:
        yield (
            f"{needs}, and rlx cannot get them from generation={generation.name}. Remove it, or choose "
            "generation=vllm, sglang or torch."
        )
    elif (model := read_config(config.model)) and not may_have_experts(model):
        yield dense_model_problem(config.model.name)
    options = generation.engine_options
    if generation.name == "vllm" and isinstance(options, dict) and options.get("enable_prefix_caching") is False:
        yield (
            f"{needs}, which vLLM keeps with its prefix cache. Remove "
            "generation.engine_args.vllm.enable_prefix_caching=false."
        )


def dense_model_problem(name: str) -> str:
    return f"policy.router_replay is for a mixture of experts, and model.name={name} has no router. Remove it."
