"""This module finds and reads recipes. Hydra composes them, as the options of the group `recipe`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from rlx.config.limits import MAX_FILES
from rlx.config.schema import GROUPS, all_keys
from rlx.config.store import SHIPPED
from rlx.config.stored_config import as_recipe
from rlx.config.yaml_files import is_stored_config, read_yaml, yaml_files
from rlx.errors import UserError, suggest


def recipe_files() -> dict[str, Path]:
    """Return the shipped recipes, and those in ./recipes, which replace any of the same name."""
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in (SHIPPED / "recipes", Path("recipes"))
        for path in yaml_files(folder.rglob("*"))
    }


def find_recipe(name: str) -> Path | None:
    """Return the file of a recipe that is given by its name, or by the path of a YAML file."""
    if path := recipe_files().get(name.removesuffix(".yaml")):
        return path
    return Path(name) if yaml_files([Path(name)]) and Path(name).is_file() else None


def recipe_values(names: Iterable[str]) -> dict[str, Any]:
    """Return the values that these recipes and their bases set, for what must be known before Hydra composes them.

    This also refuses a recipe that Hydra could not compose. No other is read, so a broken one harms only its users.
    """
    merged = OmegaConf.create()
    for name in names:
        for count, values in enumerate(_with_bases(name, ())):
            if count > MAX_FILES:
                raise _too_many_bases(name)
            merged.merge_with({key: value for key, value in values.items() if key != "defaults"})
    return cast(dict[str, Any], OmegaConf.to_container(merged))


def _with_bases(name: str, extended_by: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    """Yield the values of each recipe that this one builds on, and then those of the recipe itself."""
    if not (path := find_recipe(name)):
        name = name.removesuffix(".yaml")
        raise UserError(f"No recipe {name} in ./recipes or among the shipped ones. {suggest(name, recipe_files())}")
    if path in extended_by:
        raise UserError(f"{path} extends itself. To build on a shipped recipe, give yours another name.")
    if len(extended_by) > MAX_FILES:
        raise _too_many_bases(extended_by[0].stem)
    values = read_recipe(path)
    for base in values.get("defaults", []):
        if isinstance(base, str) and base != "_self_":
            yield from _with_bases(base.removeprefix("/recipe/"), (*extended_by, path))
    yield values


def _too_many_bases(name: str) -> UserError:
    return UserError(f"The recipe {name} builds on more than {MAX_FILES} others, which is the limit. Join some.")


def read_recipe(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    _check_defaults(path, values)
    _check_sections(path, values)
    return as_recipe(values) if is_stored_config(values) else values


def _check_defaults(path: Path, values: Any) -> None:
    if not isinstance(values, dict) or not isinstance(values.get("defaults", []), list):
        raise UserError(f"{path} must hold sections such as `model:`, and `defaults:` must be a list.")
    for entry in values.get("defaults", []):
        choices = list(entry.values()) if isinstance(entry, dict) else []
        is_one_choice = len(choices) == 1 and isinstance(choices[0], str | list | None)
        if not isinstance(entry, str) and not is_one_choice:
            raise UserError(
                f"{path}: `defaults:` holds {json.dumps(entry)}. Each entry is the name of a recipe, or one choice "
                "such as `override /algorithm: dapo`."
            )


def _check_sections(path: Path, values: dict[str, Any]) -> None:
    for name in values:
        section, _, rest = str(name).partition(".")
        if rest:
            raise UserError(f"{path}: {name} is for the command line. Here, indent {rest} below `{section}:`.")
    sections = {key.partition(".")[0] for key in all_keys() if "." in key}
    for section in (sections | {"hydra"}) - {*GROUPS, "logger"}:
        if not isinstance(values.get(section, {}), dict):
            raise UserError(f"{path}: {section} takes keys, indented below it. --help lists them.")
    for group in (*GROUPS, "logger"):
        if not isinstance(choice := values.get(group, {}), dict):
            raise UserError(
                f"{path}: {group} takes keys. To choose one, write `defaults: [override /{group}: {choice}]`."
            )
