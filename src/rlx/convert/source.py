"""This module loads a config in NeMo-RL's dialect, and remembers the keys that have been read."""

import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self, cast

import yaml
from hydra.errors import HydraException
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.limits import MAX_FILES, check_interpolations
from rlx.config.overrides import parse
from rlx.config.secrets import map_texts
from rlx.config.yaml_files import parse_file
from rlx.errors import UserError, first_line

VARIABLE = "\ue000"  # stands for the $ of ${oc.env:NAME}, which the recipe keeps: its value may be a secret


def _multiply(first: float, second: float) -> float:
    """Python would repeat a text or a list, to any size."""
    if not isinstance(first, int | float) or not isinstance(second, int | float):
        raise TypeError("mul takes two numbers")
    return first * second


_RESOLVERS: dict[str, Any] = {
    "mul": _multiply,
    "add": operator.add,
    "div": operator.truediv,
    "max": max,
    "kept_variable": lambda *parts: f"{VARIABLE}{{oc.env:{','.join(map(str, parts))}}}",
}


class Source:
    """This is the NeMo-RL config that is being converted, which remembers the keys that have been read."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path = path
        self._values = values
        self._read: set[str] = set()
        self.last_key = ""  # the latest that was taken, for the message about a value of the wrong kind

    @classmethod
    def load(cls, path: Path, overrides: Sequence[str]) -> Self:
        for name, resolver in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, resolver, replace=True)
        try:
            config = OmegaConf.create(_with_parents(path, (), []))
            _apply(config, overrides)
            raw = map_texts(OmegaConf.to_container(config), lambda text: text.replace("${oc.env:", "${kept_variable:"))
            check_interpolations(raw, str(path))
            return cls(path, _resolved(OmegaConf.create(raw)))
        except (OmegaConfBaseException, HydraException) as error:
            raise UserError(f"{path} or an override cannot be read: {first_line(error)}") from None

    def peek(self, key: str, default: Any = None) -> Any:
        """Return a key's value. Null, and the word None that launchers pass, count as absent."""
        value: Any = self._values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return default if value in (None, "None") else value

    def has(self, key: str) -> bool:
        return self.peek(key) is not None

    def take(self, key: str, default: Any = None) -> Any:
        """Return a key's value. The key, and all below it, is accounted for from now on."""
        self._read.add(key)
        self.last_key = key
        if self.peek(key) == MISSING and not re.search(r"(name|path|dir)$", key):
            raise UserError(f"{key} is mandatory, or rests on a key that is. Give the value as an override.")
        return self.peek(key, default)

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Yield the keys that nothing has taken, apart from blocks that say that they are not enabled."""

        def walk(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
            for name, value in values.items():
                if (key := f"{prefix}{name}") in self._read:
                    continue
                if not isinstance(value, dict):
                    yield key, value
                elif value.get("enabled") is not False or key in ("checkpointing", "policy.generation.colocated"):
                    yield from walk(value, f"{key}.")

        return walk(self._values, "")

    def file(self, name: str) -> Path | None:
        """NeMo-RL's paths start from the root of its checkout, which is somewhere above the config."""
        return next((root / name for root in (Path(), *self.path.resolve().parents) if (root / name).is_file()), None)


def _with_parents(path: Path, children: tuple[Path, ...], read: list[Path]) -> dict[str, Any]:
    """Load a config with those that it inherits from. `read` gathers each file that has been read for this config."""
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself, through `defaults`. Break the circle.")
    if len(read) > MAX_FILES:
        raise UserError(f"{read[0]} inherits from more than {MAX_FILES} files, which is the limit. Join some.")
    read.append(path)
    parse_file(path)  # for its limits alone, since the values must be those that NeMo-RL reads
    try:
        config = OmegaConf.load(path)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML: {error}") from None
    if not isinstance(config, DictConfig):
        raise UserError(f"{path} must hold sections such as `grpo:`.")
    child = cast(dict[str, Any], OmegaConf.to_container(config))
    parents = child.pop("defaults", None) or []
    merged: dict[str, Any] = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        merged = _merged(merged, _with_parents(path.parent / str(parent), (*children, path.resolve()), read))
    for name, section in child.items():
        if isinstance(section, dict) and section.pop("_override_", False):
            merged.pop(name, None)
    return _merged(merged, child)


def _merged(base: Any, child: Any) -> Any:
    """OmegaConf's own merge refuses to put a list in the place of a mapping, which these configs do."""
    if not isinstance(base, dict) or not isinstance(child, dict):
        return base if child == MISSING and base is not None else child
    return base | {name: _merged(base.get(name), value) for name, value in child.items()}


def _apply(config: DictConfig, overrides: Sequence[str]) -> None:
    for override in parse(overrides):
        key = override.key_or_group
        parent, _, name = key.rpartition(".")
        section = OmegaConf.select(config, parent) if parent else config
        exists = isinstance(section, DictConfig) and name in list(section)
        if override.is_sweep_override():
            raise UserError(f"{override.input_line} has several values. Convert one, and sweep over the recipe.")
        if not exists and not (override.is_add() or override.is_force_add()):
            raise UserError(f"The config has no {key}. Check its spelling, or add it as +{key}=VALUE.")
        if override.is_delete():
            del section[name]
        else:
            OmegaConf.update(config, key, override.value(), force_add=True)


def _resolved(node: Any) -> Any:
    """Resolve a node. What rests on a mandatory value that is not set is itself not set, rather than an error."""
    if not OmegaConf.is_config(node):
        return node

    def child(key: Any) -> Any:
        try:
            return _resolved(node[key])
        except OmegaConfBaseException as error:
            if re.search("mandatory", str(error), re.IGNORECASE):
                return MISSING
            raise UserError(f"{error.full_key} cannot be resolved: {first_line(error)}") from None

    return (
        {str(key): child(key) for key in node} if isinstance(node, DictConfig) else list(map(child, range(len(node))))
    )
