"""Hands the schemas and the chosen recipes to Hydra's ConfigStore."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from rlx.config.file_source import register_file_source
from rlx.config.limits import MAX_FILES
from rlx.config.schema import GROUPS, LOGGERS, Config, all_keys
from rlx.config.yaml_files import read_yaml, yaml_files
from rlx.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parents[1]
CONF_DIR = SHIPPED / "conf"


def built_pythons(name: str) -> list[Path]:
    """Where `make NAME` may have put an interpreter: here, in rlx's checkout, or beside this virtualenv."""
    return [root / ".venvs" / name / "bin/python" for root in (Path.cwd(), SHIPPED, Path(sys.prefix).parent)]


def register_schemas() -> None:
    register_file_source()
    store = ConfigStore.instance()
    store.store(name="schema", node=_open(OmegaConf.structured(Config)))
    for group, options in GROUPS.items():
        for name, schema in options.items():
            store.store(group=group, name=name, node=_open(OmegaConf.structured(schema)))
    for name, schema in LOGGERS.items():
        store.store(group="logger", name=name, node=_open(OmegaConf.structured(schema)), package=f"logger.{name}")


def _open(node: DictConfig) -> DictConfig:
    """Let unknown keys through composition, so that the check sees them all, wherever they were written."""
    OmegaConf.set_struct(node, False)
    for name in node:
        if not OmegaConf.is_missing(node, name) and isinstance(child := node[name], DictConfig):
            _open(child)
    return node


def group_options(group: str) -> list[str]:
    presets = sorted(path.stem for path in (CONF_DIR / group).glob("*.yaml"))
    return [*GROUPS.get(group, LOGGERS if group == "logger" else {}), *presets]


def preset_values(group: str, name: str) -> dict[str, Any]:
    """What a preset sets on top of its dataclass."""
    path = CONF_DIR / group / f"{name}.yaml"
    values = read_yaml(path, group) if path.exists() else {}
    return {key: value for key, value in values.items() if key != "defaults"}


def recipe_files() -> dict[str, Path]:
    """The shipped recipes, and those in ./recipes, which replace any of the same name."""
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in (SHIPPED / "recipes", Path("recipes"))
        for path in yaml_files(folder.rglob("*"))
    }


def register_recipes(names: Iterable[str]) -> dict[str, Any]:
    """Register these recipes and those they extend, and return the values that they set.

    No other recipe is read, so a broken one harms only those who ask for it.
    """
    files, merged = recipe_files(), OmegaConf.create()
    for name in names:
        for count, (recipe, values) in enumerate(_with_bases(name, files, ())):
            if count > MAX_FILES:
                raise _too_many_bases(name)
            folder, _, stem = f"recipe/{recipe}".rpartition("/")
            ConfigStore.instance().store(group=folder, name=stem, node=values, package="_global_")
            merged.merge_with({key: value for key, value in values.items() if key != "defaults"})
    return cast(dict[str, Any], OmegaConf.to_container(merged))


def _with_bases(
    name: str, files: dict[str, Path], extended_by: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the values of each recipe that this one builds on, and then its own."""
    name = name.removesuffix(".yaml")
    if name not in files:
        raise UserError(f"No recipe {name} in ./recipes or among the shipped ones. {suggest(name, files)}")
    if name in extended_by:
        raise UserError(f"{files[name]} extends itself. To build on a shipped recipe, give yours another name.")
    if len(extended_by) > MAX_FILES:
        raise _too_many_bases(extended_by[0])
    values = _read(files[name])
    for base in values.get("defaults", []):
        if isinstance(base, str) and base != "_self_":
            yield from _with_bases(base.removeprefix("/recipe/"), files, (*extended_by, name))
    yield name, values


def _too_many_bases(name: str) -> UserError:
    return UserError(f"The recipe {name} builds on more than {MAX_FILES} others, which is the limit. Join some.")


def _read(path: Path) -> dict[str, Any]:
    values = read_yaml(path)
    if not isinstance(values, dict) or not isinstance(values.get("defaults", []), list):
        raise UserError(f"{path} must hold sections such as `model:`, and `defaults:` must be a list.")
    for entry in values.get("defaults", []):
        choices = list(entry.values()) if isinstance(entry, dict) else []
        if not isinstance(entry, str) and not (len(choices) == 1 and isinstance(choices[0], str | list | None)):
            raise UserError(
                f"{path}: `defaults:` holds {json.dumps(entry)}. Each entry is the name of a recipe, or one choice "
                "such as `override /algorithm: dapo`."
            )
    for name in values:
        section, _, rest = str(name).partition(".")
        if rest:
            raise UserError(f"{path}: {name} is for the command line. Here, indent {rest} below `{section}:`.")
    for section in {key.partition(".")[0] for key in all_keys() if "." in key} - {*GROUPS, "logger"}:
        if not isinstance(values.get(section, {}), dict):
            raise UserError(f"{path}: {section} takes keys, indented below it. --help lists them.")
    for group in (*GROUPS, "logger"):
        if not isinstance(choice := values.get(group, {}), dict):
            raise UserError(
                f"{path}: {group} takes keys. To choose one, write `defaults: [override /{group}: {choice}]`."
            )
    if "defaults" in values and "_self_" not in values["defaults"]:  # a recipe wins over those it extends
        overrides = [entry for entry in values["defaults"] if str(entry).startswith("{'override ")]
        values["defaults"] = [*(entry for entry in values["defaults"] if entry not in overrides), "_self_", *overrides]
    return values
