"""What is known of `optim._target_` without importing it. policy/optimizer_trial.py tries the optimizer itself."""

import math
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from rlx.config.layers import ConfigSources
from rlx.config.policies import MegatronConfig
from rlx.config.schema import Config
from rlx.config.sections import OptimConfig

_OF_ADAMW = ("amsgrad", "maximize", "foreach", "fused")  # any other key beside AdamW is a slip


def gather_optimizer_arguments(values: dict[str, Any], config_sources: ConfigSources) -> None:
    """Set the optimizer's own arguments aside. Another optimizer than AdamW keeps its defaults where none is given."""
    known = {entry.name for entry in fields(OptimConfig)}
    names = [name for name in values if name not in known]
    if values.get("_target_") == OptimConfig._target_:
        names = [name for name in names if name in _OF_ADAMW]
    else:
        given = {name for layer in config_sources.layers for name in layer.names_below("optim")}
        values |= dict.fromkeys({"beta1", "beta2", "eps"} - given)
    values["extra_arguments"] = {name: values.pop(name) for name in names}


def optimizer_problems(config: Config) -> Iterator[str]:
    optim = config.optim
    is_number = isinstance(optim.eps, int | float) and 0 < optim.eps < math.inf
    is_list = isinstance(optim.eps, list) and optim._target_ != OptimConfig._target_
    if not (optim.eps is None or is_number or is_list):
        yield f"optim.eps={optim.eps}: the value should be a number greater than 0."
    if config.algorithm.trains and isinstance(config.policy, MegatronConfig) and not optim.is_plain_adamw:
        keys = ", ".join(f"optim.{name}" for name in optim.extra_arguments)
        chosen = keys if optim._target_ == OptimConfig._target_ else f"optim._target_={optim._target_}"
        yield (
            f"policy=megatron cannot take {chosen}. Its distributed optimizer cuts the weights into flat pieces, "
            "across their rows and columns, and keeps only plain AdamW's state for those. Choose policy=fsdp."
        )


def state_values(optim: OptimConfig) -> int:
    """Return how many float32 values the optimizer keeps for each weight. An unknown one is taken to be as AdamW."""

    def count(*switches: str) -> int:
        return sum(bool(optim.extra_arguments.get(name)) for name in switches)

    by_name = {
        "Adafactor": 0,  # only a row and a column for each matrix
        "Adagrad": 1,
        "Adam": 2 + count("amsgrad"),
        "AdamW": 2 + count("amsgrad"),
        "ASGD": 1,
        "Muon": 1,
        "RMSprop": 1 + count("momentum", "centered"),
        "SGD": count("momentum"),
    }
    return by_name.get(optim._target_.removeprefix("torch.optim."), 2)
