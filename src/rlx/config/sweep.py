"""Checks every member of a sweep before the first one starts, and gives each a folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hydra import compose
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from rlx.config.arguments import concealed_arguments, secrets_in
from rlx.config.check import check
from rlx.config.fingerprints import digest
from rlx.config.overrides import parse, written_by
from rlx.config.schema import Config
from rlx.config.secrets import Secrets
from rlx.errors import UserError
from rlx.seeds import derive_seed

_MAX_NAME = 120


def sweep_overrides(hydra_config: Any, arguments: Sequence[str]) -> list[Override]:
    """The overrides of the whole sweep: those of `hydra.sweeper.params` in a recipe, then the command line's."""
    in_recipe = hydra_config.sweeper.get("params") or {}
    return parse([*(f"{key}={value}" for key, value in in_recipe.items()), *arguments])


def members(sweep: Sequence[Override]) -> dict[str, tuple[Config, Secrets]]:
    """The checked config of each member and its secrets, by the name of its folder."""
    if any(override.key_or_group == "run.dir" and override.is_sweep_override() for override in sweep):
        raise UserError("A sweep has one run.dir, with a subfolder for each member. Give it a single value.")
    configs: dict[str, tuple[Config, Secrets]] = {}
    for arguments in BasicSweeper.split_arguments(list(sweep), max_batch_size=None)[0]:
        if (name := member_name(arguments, sweep)) in configs:
            raise UserError(f"The sweep holds {name} twice. Remove one.")
        composed = compose("config", list(arguments), return_hydra_config=True)
        with open_dict(composed):
            choices = composed.pop("hydra").runtime.choices
        config = check(composed, written_by(arguments), name, choices.get("algorithm", ""))
        configs[name] = config, Secrets.active()
    return configs


def member_name(arguments: Sequence[str], sweep: Sequence[Override]) -> str:
    """Such as `optim.lr=1e-06,run.seed=2`. A hash keeps apart names that had to be cut, cleaned or concealed."""
    varied = sorted({override.key_or_group for override in sweep if override.is_sweep_override()})

    def joined(arguments: Sequence[str]) -> str:
        values = {override.key_or_group: override.get_value_element_as_str() for override in parse(arguments)}
        return ",".join(f"{key}={values[key]}" for key in varied) or "run"

    name, shown = joined(arguments), joined(concealed_arguments(arguments, secrets_in(arguments)))
    safe = re.sub(r"[^\w.,=+-]", "_", shown)[:_MAX_NAME]
    if shown != name:
        return f"{safe}-{digest(name)}"
    return name if safe == name else f"{safe}-{derive_seed(name):016x}"


def without_secrets(sweep: DictConfig) -> DictConfig:
    """A copy of the config of a whole sweep, for Hydra to save. Interpolations stay unresolved."""
    values = cast(dict[str, Any], OmegaConf.to_container(sweep))
    hydra = values.pop("hydra")
    params = hydra["sweeper"].get("params") or {}
    in_recipe, typed = [f"{key}={value}" for key, value in params.items()], hydra["overrides"]["task"]
    found = secrets_in([*in_recipe, *typed])
    secrets = replace(found, literals=[*found.literals, *Secrets.active().literals])
    hydra["overrides"]["task"] = concealed_arguments(typed, secrets)
    hydra["job"]["override_dirname"] = ",".join(sorted(hydra["overrides"]["task"]))
    params.update(argument.partition("=")[::2] for argument in concealed_arguments(in_recipe, secrets))
    hydra["job"]["env_set"] = secrets.concealed(hydra["job"]["env_set"])
    return OmegaConf.create({"hydra": hydra, **secrets.concealed(values)})


def place(config: Config, sweep_dir: Path, name: str) -> None:
    config.run.dir = str(sweep_dir / name)
    config.run.name = f"{config.run.name}/{name}"
