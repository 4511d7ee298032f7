"""What schemas are made of: documented keys, choices, and the base of everything with a `_target_`."""

import copy
from dataclasses import dataclass, field
from typing import Any

# Schemas travel to an engine's virtualenv, which need not have OmegaConf or pydantic.
MISSING: Any = "???"


def key(default: Any, description: str, *, choices: tuple[str, ...] = (), **limits: float) -> Any:
    """A config key. `limits` are pydantic's (gt, ge, lt, le, min_length, max_length); `--help` shows the rest."""
    metadata: dict[str, Any] = {"description": description, "choices": choices, **limits}
    if choices:  # OmegaConf cannot hold a Literal
        metadata["pattern"] = f"^({'|'.join(choices)})$"
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def changed(schema: Any, name: str, default: Any) -> Any:
    """An inherited key with another default."""
    return field(default=default, metadata=schema.__dataclass_fields__[name].metadata)


@dataclass
class Section:
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


@dataclass
class Component(Section):
    """The config of something that the runner instantiates."""

    _target_: str = MISSING
    # Keys outside the schema, which the check gathers here when `_target_` is the user's own class.
    own_arguments: dict[str, Any] = field(default_factory=dict, metadata={"omegaconf_ignore": True})
