"""This module hands the schemas to Hydra's ConfigStore, and knows where the shipped files lie."""

import functools
import sys
from dataclasses import field, make_dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from rlx.config.schema import GROUPS, LOGGERS, Config
from rlx.config.yaml_files import read_yaml, yaml_files

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ and recipes/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parents[1]
CONF_DIR = SHIPPED / "conf"
USER_CONF_DIR = Path("conf")

# The groups have no type at the root, so that a preset need not name the option that it builds on.
_Root = make_dataclass("_Root", [(group, Any, field(default_factory=dict)) for group in GROUPS], bases=(Config,))
_Root.__module__ = __name__  # Hydra's launchers pickle the store


def built_pythons(name: str) -> list[Path]:
    """Return where `make NAME` may have put an interpreter: here, in rlx's checkout, or beside this virtualenv."""
    return [root / ".venvs" / name / "bin/python" for root in (Path.cwd(), SHIPPED, Path(sys.prefix).parent)]


def register_schemas() -> None:
    options: list[tuple[str, str, Any]] = [
        (group, name, schema) for group, schemas in GROUPS.items() for name, schema in schemas.items()
    ]
    _register(ConfigStore.instance(), tuple(options))


@functools.lru_cache(maxsize=1)  # this is a fifth of the time of composing, which one process may do often
def _register(store: ConfigStore, options: tuple[tuple[str, str, type], ...]) -> None:
    store.store(name="schema", node=open_node(_Root))
    for group, name, schema in options:
        store.store(group=group, name=name, node=open_node(schema))
    for name, schema in LOGGERS.items():
        store.store(group="logger", name=name, node=open_node(schema), package=f"logger.{name}")


def open_node(schema: type) -> DictConfig:
    """Return a schema's defaults, in a node that takes unknown keys.

    The check then reports them all, with suggestions.
    """
    return _opened(OmegaConf.structured(schema))


def _opened(node: DictConfig) -> DictConfig:
    OmegaConf.set_struct(node, False)
    for name in node:
        if not OmegaConf.is_missing(node, name) and isinstance(child := node[name], DictConfig):
            _opened(child)
    return node


def built_in_options(group: str) -> list[str]:
    """Return the options of a group that are dataclasses, with the default first."""
    return list(LOGGERS if group == "logger" else GROUPS.get(group, {}))


def preset_files(group: str, folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in yaml_files((folder / group).glob("*"))}


def group_options(group: str) -> list[str]:
    """Return the built-in options, the shipped presets and those in ./conf."""
    presets = preset_files(group, CONF_DIR) | preset_files(group, USER_CONF_DIR)
    return list(dict.fromkeys([*built_in_options(group), *presets]))


def preset_values(group: str, name: str) -> dict[str, Any]:
    """Return what a shipped preset sets on top of the option that it builds on."""
    path = CONF_DIR / group / f"{name}.yaml"
    values = read_yaml(path, group) if path.exists() else {}
    return {key: value for key, value in values.items() if key != "defaults"}
