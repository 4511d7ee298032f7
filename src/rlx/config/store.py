"""Hands the schemas and the chosen recipes to Hydra's ConfigStore."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.schema import GROUPS, LOGGERS, Config, all_keys
from rlx.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parents[1]
CONF_DIR = SHIPPED / "conf"


def built_pythons(name: str) -> list[Path]:
    """Where `make NAME` may have put an interpreter: here, in rlx's checkout, or beside this virtualenv."""
    return [root / ".venvs" / name / "bin/python" for root in (Path.cwd(), SHIPPED, Path(sys.prefix).parent)]


def register_schemas() -> None:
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
    return {key: value for key, value in _read(path).items() if key != "defaults"} if path.exists() else {}


def recipe_files() -> dict[str, Path]:
    """The shipped recipes, and those in ./recipes, which replace any of the same name."""
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path
        for folder in (SHIPPED / "recipes", Path("recipes"))
        for path in sorted([*folder.rglob("*.yml"), *folder.rglob("*.yaml")])
    }


def register_recipes(names: Iterable[str], extended_by: tuple[str, ...] = ()) -> dict[str, Any]:
    """Register these recipes and those they extend, and return the values that they set.

    No other recipe is read, so a broken one harms only those who ask for it.
    """
    files, merged = recipe_files(), OmegaConf.create()
    for name in (name.removesuffix(".yaml") for name in names):
        if name not in files:
            raise UserError(f"No recipe {name} in ./recipes or among the shipped ones. {suggest(name, files)}")
        if name in extended_by:
            raise UserError(f"{files[name]} extends itself. To build on a shipped recipe, give yours another name.")
        values = _read(files[name])
        folder, _, stem = f"recipe/{name}".rpartition("/")
        ConfigStore.instance().store(group=folder, name=stem, node=values, package="_global_")
        bases = [entry for entry in values.pop("defaults", []) if isinstance(entry, str) and entry != "_self_"]
        inherited = register_recipes([base.removeprefix("/recipe/") for base in bases], (*extended_by, name))
        merged.merge_with(inherited, values)
    return cast(dict[str, Any], OmegaConf.to_container(merged))


def _read(path: Path) -> dict[str, Any]:
    try:
        values = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(path)))
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError, OSError) as error:
        raise UserError(f"{path} is not valid UTF-8 YAML: {error}") from None
    if not isinstance(values, dict) or not isinstance(values.get("defaults", []), list):
        raise UserError(f"{path} must hold sections such as `model:`, and `defaults:` must be a list.")
    for section in {key.partition(".")[0] for key in all_keys() if "." in key} - {*GROUPS, "logger"}:
        if not isinstance(values.get(section, {}), dict):
            raise UserError(f"{path}: {section} takes keys, indented below it. --help lists them.")
    for group in (*GROUPS, "logger"):
        if not isinstance(choice := values.get(group, {}), dict):
            raise UserError(
                f"{path}: {group} takes keys. To choose one, write `defaults: [override /{group}: {choice}]`."
            )
    if isinstance(values.get("cluster", {}).get("time"), int):  # YAML reads 4:00:00 as a number in base 60
        values["cluster"]["time"] = yaml.load(path.read_bytes(), yaml.BaseLoader)["cluster"]["time"]
    if "defaults" in values and "_self_" not in values["defaults"]:  # a recipe wins over those it extends
        overrides = [entry for entry in values["defaults"] if str(entry).startswith("{'override ")]
        values["defaults"] = [*(entry for entry in values["defaults"] if entry not in overrides), "_self_", *overrides]
    return values
