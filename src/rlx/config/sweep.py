"""This module checks every member of a sweep before the first one starts, and gives each a folder."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from rlx.config import overrides
from rlx.config.arguments import redacted_arguments, secrets_in
from rlx.config.compose import as_current_job, checked_config
from rlx.config.fingerprints import digest
from rlx.config.identity import is_compared
from rlx.config.recipes import recipe_values
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.secrets import CONCEALED, Secrets
from rlx.config.upgrades import earlier_values, is_kept, read_config, stored_version, with_current_paths
from rlx.errors import UserError
from rlx.seeds import derive_seed

_MAX_NAME = 120
_KEY_IN_NAME = re.compile(r"(?:^|,)([\w.-]+)=")
_NEVER_COMPARED = ("run.dir", "run.name", "run.steps", "dry_run")


@dataclass(frozen=True)
class Member:
    """A member is one run of a sweep, with its checked config."""

    arguments: list[str]
    varied_keys: list[str]
    folder: str  # within the sweep's run.dir
    config: Config
    secrets: Secrets

    @property
    def name(self) -> str:
        """Return what this sweep calls the member. An earlier sweep may have given its folder another name."""
        return member_name(self.arguments, self.varied_keys)


def member_arguments(sweep: Sequence[Override]) -> list[list[str]]:
    """Return the overrides of each member. In a sweep over recipes, each recipe adds its own `hydra.sweeper.params`."""
    swept = next((entry for entry in sweep if entry.key_or_group == "recipe" and entry.is_sweep_override()), None)
    if not swept:
        return _product(sweep)
    sweeps, has_params = [], False
    for value in swept.sweep_string_iterator():
        [recipe] = overrides.parse([f"{swept.get_key_element()}={value}"])
        in_recipe = recipe_params(recipe_values(overrides.recipe_names([recipe])).get("hydra", {}))
        has_params = has_params or bool(in_recipe)
        sweeps.append([*overrides.parse(in_recipe), *(recipe if entry is swept else entry for entry in sweep)])
    return [arguments for each in sweeps for arguments in _product(each)] if has_params else _product(sweep)


def _product(sweep: Sequence[Override]) -> list[list[str]]:
    if interval := next((entry for entry in sweep if entry.is_interval_sweep()), None):
        raise UserError(f"{interval.input_line} needs a search. Add hydra/sweeper=optuna, or list the values.")
    return BasicSweeper.split_arguments(list(sweep), max_batch_size=None)[0]


def recipe_params(hydra_node: Any) -> list[str]:
    """Return the overrides that a recipe lists under `hydra.sweeper.params`."""
    params = hydra_node.get("sweeper", {}).get("params") or {}
    return [f"{key}={value}" for key, value in params.items()]


def varied_keys(job: Any, command_line: Sequence[str]) -> list[str]:
    """Return the keys that a job's recipe or the command line sweeps over."""
    sweep = overrides.parse([*recipe_params(job), *command_line])
    return sorted({override.key_or_group for override in sweep if override.is_sweep_override()})


def members(sweep: DictConfig) -> list[Member]:
    """Compose and check each member of the sweep that Hydra has composed."""
    all_arguments = member_arguments(overrides.parse([*recipe_params(sweep.hydra), *overrides.of_job(sweep.hydra)]))
    found = [checked_member(sweep, number, arguments) for number, arguments in enumerate(all_arguments)]
    if len({member.config.run.dir for member in found}) > 1:
        raise UserError(
            "A sweep has one run.dir, with a subfolder for each member. Give it a value that is the same for all."
        )
    taken: set[str] = set()
    for member in found:
        if member.folder in taken:
            raise UserError(f"The sweep holds {member.folder} twice. Remove one.")
        taken.add(member.folder)
    earlier = _earlier_members(found[0].config.run.dir)
    for number, member in enumerate(found):
        if (folder := _folder_among(earlier, member, taken - {member.folder})) != member.folder:
            found[number] = checked_member(sweep, number, member.arguments, folder)  # a resumed run keeps its defaults
            taken.add(folder)
    return found


def checked_member(sweep: DictConfig, number: int, arguments: list[str], folder: str = "") -> Member:
    """Compose and check the member that has these overrides."""
    composed = GlobalHydra.instance().config_loader().load_sweep_config(sweep, arguments)
    composed.hydra.job.id = composed.hydra.job.num = number
    keys = varied_keys(composed.hydra, overrides.of_job(sweep.hydra))
    folder = folder or member_name(arguments, keys)
    with as_current_job(composed):
        config = checked_config(composed, HydraConfig.get(), folder)
    OmegaConf.copy_cache(composed, sweep)  # ${now:...} is then the same for all members
    return Member(arguments, keys, folder, config, Secrets.active())


def member_name(arguments: Sequence[str], keys: Collection[str]) -> str:
    """Return a name such as `optim.lr=1e-06,run.seed=2`.

    A hash keeps apart those that had to be cut, cleaned or concealed.
    """

    def joined(arguments: Sequence[str]) -> str:
        values = {entry.key_or_group: entry.get_value_element_as_str() for entry in overrides.parse(arguments)}
        return ",".join(f"{key}={values[key]}" for key in sorted(keys) if key in values) or "run"

    name = joined(arguments)
    shown = joined(redacted_arguments(arguments, secrets_in(arguments)))
    safe = re.sub(r"[^\w.,=+-]", "_", shown)[:_MAX_NAME]
    if shown != name:
        return f"{safe}-{digest(name)}"
    return name if safe == name else f"{safe}-{derive_seed(name):016x}"


def _earlier_members(root: str | None) -> dict[Path, dict[str, Any]]:
    """Return the flat config of each run that has started or been submitted in a sweep's folder."""
    configs = {}
    for folder in sorted(Path(root).expanduser().glob("*/")) if root else []:
        # A damaged run is reported when a member of that name resumes it.
        with suppress(OSError, ValueError, KeyError, UserError):
            if (folder / "config.yaml").exists():
                configs[folder] = flatten(read_config(folder / "config.yaml"))
            else:
                submitted = json.loads((folder / "slurm/job.json").read_bytes())["config"]
                configs[folder] = flatten(with_current_paths(submitted))
    return configs


def _folder_among(earlier: dict[Path, dict[str, Any]], member: Member, taken: Collection[str]) -> str:
    """Return the folder in which an earlier sweep ran this member, whatever that varied, or else a new one."""
    same = [path.name for path in earlier if path.name not in taken and _is_same_run(member, path, earlier[path])]
    if same:
        return member.folder if member.folder in same else same[0]
    if any(path.name == member.folder for path in earlier):
        return member.folder  # the resume then says what has changed
    keys = {key for path in earlier for key in _KEY_IN_NAME.findall(path.name)}
    return member_name(member.arguments, keys.union(member.varied_keys))


def _is_same_run(member: Member, folder: Path, stored: dict[str, Any]) -> bool:
    """Return whether a stored config agrees with the member in what it learns, and in what either sweep varies."""
    today = flatten(member.secrets.concealed(to_dict(member.config)))
    stored = earlier_values(today) | stored
    varied = {*member.varied_keys, *_KEY_IN_NAME.findall(folder.name)}
    version = stored_version(folder)
    for key in today.keys() | stored.keys():
        before, now = stored.get(key), today.get(key)
        is_varied = any(f"{key}.".startswith(f"{name}.") for name in varied)
        if is_varied and CONCEALED in str(now):  # two secrets look alike once they are concealed
            return False
        if before == now or (key not in varied and is_kept(key, before, now, version=version, in_recipe=False)):
            continue
        is_learned = is_compared(key, trains=member.config.algorithm.trains) or key == "data.train"
        may_follow_a_file = bool(varied & {"recipe", "site"}) and key not in _NEVER_COMPARED
        if is_varied or is_learned or may_follow_a_file:
            return False
    return True


def without_secrets(sweep: DictConfig) -> DictConfig:
    """Return a copy of the config of a whole sweep, for Hydra to save. Interpolations stay unresolved."""
    values = cast(dict[str, Any], OmegaConf.to_container(sweep))
    hydra = values.pop("hydra")
    params = hydra["sweeper"].get("params") or {}
    in_recipe, typed = recipe_params(hydra), hydra["overrides"]["task"]
    found = secrets_in([*in_recipe, *typed])
    secrets = replace(found, literals=[*found.literals, *Secrets.active().literals])
    hydra["overrides"]["task"] = redacted_arguments(typed, secrets)
    hydra["job"]["override_dirname"] = ",".join(sorted(hydra["overrides"]["task"]))
    for argument in redacted_arguments(in_recipe, secrets):
        key, _, value = argument.partition("=")
        params[key] = value
    hydra["job"]["env_set"] = secrets.concealed(hydra["job"]["env_set"])
    return OmegaConf.create({"hydra": hydra, **secrets.concealed(values)})


def move_into_sweep(config: Config, sweep_dir: Path, folder: str) -> None:
    """Give a member its folder within the sweep's, and a name that tells it from the others."""
    config.run.dir = str(sweep_dir / folder)
    config.run.name = f"{config.run.name}/{folder}"
