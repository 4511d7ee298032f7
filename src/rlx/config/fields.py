"""Schemas are made of these parts: documented keys, sections, and components, which have a `_target_`."""

import copy
from dataclasses import dataclass, field
from typing import Any

# Schemas travel to an engine's virtualenv, which need not have OmegaConf or pydantic.
MISSING: Any = "???"


def key(default: Any, description: str, *, choices: tuple[str, ...] = (), **limits: float) -> Any:
    """Define a config key.

    `limits` are pydantic's (gt, ge, lt, le, min_length, max_length); `--help` shows the rest.
    """
    metadata: dict[str, Any] = {"description": description, "choices": choices, **limits}
    if choices:  # OmegaConf cannot hold a Literal
        metadata["pattern"] = f"^({'|'.join(choices)})$"
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def changed(schema: Any, name: str, default: Any) -> Any:
    """Redefine an inherited key with another default."""
    return field(default=default, metadata=schema.__dataclass_fields__[name].metadata)


@dataclass
class Section:
    """A section is a part of the config. pydantic refuses its unknown keys and numbers that are not finite."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@dataclass
class Component(Section):
    """A component is the config of something that Hydra instantiates from its `_target_`."""

    _target_: str = MISSING
    # Keys outside the schema, which the check gathers here when `_target_` is the user's own class.
    extra_arguments: dict[str, Any] = field(default_factory=dict, metadata={"omegaconf_ignore": True})
