"""Checks every member of a sweep before the first one starts, and gives each a folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override
from omegaconf import open_dict

from rlx.config.check import check
from rlx.config.overrides import parse, written_by
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.seeds import derive_seed

_MAX_NAME = 120


def sweep_overrides(hydra_config: Any, arguments: Sequence[str]) -> list[Override]:
    """The overrides of the whole sweep: those of `hydra.sweeper.params` in a recipe, then the command line's."""
    in_recipe = hydra_config.sweeper.get("params") or {}
    return parse([*(f"{key}={value}" for key, value in in_recipe.items()), *arguments])


def members(sweep: Sequence[Override]) -> dict[str, Config]:
    """The checked config of each member, by the name of its folder."""
    if any(override.key_or_group == "run.dir" and override.is_sweep_override() for override in sweep):
        raise UserError("A sweep has one run.dir, with a subfolder for each member. Give it a single value.")
    configs: dict[str, Config] = {}
    for arguments in BasicSweeper.split_arguments(list(sweep), max_batch_size=None)[0]:
        if (name := member_name(arguments, sweep)) in configs:
            raise UserError(f"The sweep holds {name} twice. Remove one.")
        composed = compose("config", list(arguments), return_hydra_config=True)
        with open_dict(composed):
            choices = composed.pop("hydra").runtime.choices
        configs[name] = check(composed, written_by(arguments), name, choices.get("algorithm", ""))
    return configs


def member_name(arguments: Sequence[str], sweep: Sequence[Override]) -> str:
    """Such as `optim.lr=1e-06,run.seed=2`. A hash keeps apart names that had to be cut or cleaned."""
    values = {override.key_or_group: override.get_value_element_as_str() for override in parse(arguments)}
    varied = sorted({override.key_or_group for override in sweep if override.is_sweep_override()})
    name = ",".join(f"{key}={values[key]}" for key in varied) or "run"
    safe = re.sub(r"[^\w.,=+-]", "_", name)[:_MAX_NAME]
    return name if safe == name else f"{safe}-{derive_seed(name):016x}"


def place(config: Config, sweep_dir: Path, name: str) -> None:
    config.run.dir = str(sweep_dir / name)
    config.run.name = f"{config.run.name}/{name}"
