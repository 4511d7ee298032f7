"""This module reads what an earlier rlx stored as today's rlx means it, by the lines of `history.CHANGES`."""

import copy
import json
import logging
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rlx.config.history import CHANGES, FIRST_RELEASE_OPTIONS, Added, Changed, Moved
from rlx.config.paths import has_progress
from rlx.config.schema import GROUPS, Config, flatten, to_dict
from rlx.errors import UserError, first_line

log = logging.getLogger(__name__)

_REMEDY = "Restore it from a copy, or move it aside: the next start of the run writes it again."


def config_version() -> int:
    """Return what a run that begins now records in its run.json. A run without one has version 0."""
    return len(CHANGES)


def generic_key(key: str) -> str:
    """Return the key without the name of the source or the reward that it belongs to."""
    key = re.sub(r"^data\.sources\.[^.]+\.(env\.)?", lambda match: match[1] or "data.", key)
    return re.sub(r"^rewards\.[^.]+", "rewards", key)


def with_current_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a config, nested or flat, in which each `_target_` names where that class is today."""
    current = {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = with_current_paths(value)
        elif str(key).endswith("_target_"):
            for change in CHANGES:
                if isinstance(change, Moved) and value == change.earlier:
                    value = change.path
        current[key] = value
    return current


def options_with_target(group: str, target: str) -> list[str]:
    """Return the built-in options that have this `_target_`, today or in the first release."""
    options, first_release = GROUPS[group], FIRST_RELEASE_OPTIONS.get(target)
    if first_release in options:
        return ["grpo", "diffu_grpo"] if first_release == "grpo" else [first_release]  # those two had one class
    current = with_current_paths({"_target_": target})["_target_"]
    return [name for name, schema in options.items() if schema._target_ == current]


def earlier_values(keys: Iterable[str]) -> dict[str, Any]:
    """For each of these keys that came after the first release, return the value of a run that lacks it."""
    added = {change.key: change.earlier for change in CHANGES if isinstance(change, Added)}
    return {key: copy.deepcopy(added[generic_key(key)]) for key in keys if generic_key(key) in added}


def is_kept(key: str, stored: Any, today: Any, *, version: int, in_recipe: bool) -> bool:
    """Return whether a run of this version stored an earlier default of the key, where rlx now fills in a later one."""
    changes = [
        change for change in CHANGES[version:] if isinstance(change, Added | Changed) and change.key == generic_key(key)
    ]
    later_defaults = [
        change.default for change in changes if not in_recipe or (isinstance(change, Changed) and change.in_recipe)
    ]
    return today in later_defaults and stored in [change.earlier for change in changes]


def keep_defaults(config: Config, folder: Path, command_line: Collection[str], recipe: Collection[str]) -> None:
    """Put the defaults that the run in `folder` began with in the place of today's. What the user set stays."""
    if not (run := _resumable_run(folder)):
        return
    version, stored = run
    today = flatten(to_dict(config))
    stored = earlier_values(today) | stored
    kept = {
        key: stored[key]
        for key, value in today.items()
        if key not in command_line
        and stored.get(key, value) != value
        and is_kept(key, stored[key], value, version=version, in_recipe=key in recipe)
    }
    for key, value in kept.items():
        set_key(config, key, value)
    if kept:
        settings = ", ".join(f"{key}={json.dumps(value)}" for key, value in kept.items())
        log.info("The run keeps the defaults that it began with, unless the command line sets them: %s.", settings)


def set_key(section: Any, key: str, value: Any) -> None:
    """Set a dotted key, through dataclasses and mappings."""
    name, _, rest = key.partition(".")
    values = section if isinstance(section, dict) else vars(section)
    if rest:
        set_key(values[name], rest, value)
    else:
        values[name] = value


def read_config(path: Path) -> dict[str, Any]:
    """Return a run's config.yaml, with today's class paths and without its list of options."""
    try:
        values = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is damaged: {first_line(error)}. {_REMEDY}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged: it holds no config. {_REMEDY}")
    values.pop("defaults", None)
    return with_current_paths(values)


def stored_version(folder: Path) -> int:
    """Return the `config_version` that the run in a folder began with."""
    with suppress(OSError, ValueError, AttributeError):  # a damaged file is reported by the check of the resume
        return json.loads((folder / "run.json").read_bytes()).get("config_version", 0)
    return 0


def _resumable_run(folder: Path) -> tuple[int, dict[str, Any]] | None:
    """Return the run's version and its flat config.

    A run that has recorded nothing starts again, with today's defaults.
    """
    is_run = (folder / "run.json").exists() or (folder / "launches.jsonl").exists()
    if not is_run or not has_progress(folder) or not (folder / "config.yaml").exists():
        return None
    return stored_version(folder), flatten(read_config(folder / "config.yaml"))
