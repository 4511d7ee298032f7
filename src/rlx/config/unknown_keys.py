"""This module words the message for a key that no schema has."""

from collections.abc import Mapping
from typing import Any

from rlx.config.schema import GROUPS, NAMED, all_keys, documented_keys, flatten
from rlx.errors import suggest


def unknown_key(name: str, value: Any, siblings: Mapping[str, Any] | None = None) -> str:
    """Name the option that has the key, or the key that was probably meant."""
    if isinstance(value, dict) and value:  # name the key in full, as it was written
        name = next(iter(flatten(value, f"{name}.")), name)
    group, _, rest = name.partition(".")
    for option, schema in GROUPS.get(group, {}).items():
        if rest in dict(documented_keys(schema)):
            return f"{name} belongs to {group}={option}. Choose that, or remove the key."
    known = all_keys()
    in_other_sections = [key for key in known if key.endswith(f".{name.rpartition('.')[2]}")]
    if in_other_sections and not any(name.startswith(f"{key}.") for key in NAMED):
        return f"Unknown key {name}. Did you mean {' or '.join(in_other_sections)}?"
    hint = suggest(name, [*(siblings or ()), *known, *GROUPS, "logger", "recipe"])
    if not hint.startswith("Did"):
        hint = "--help lists the keys."
    if not rest:
        hint += f" A value of your own goes below `vars:`, and is then ${{vars.{name}}}."
    return f"Unknown key {name}. {hint}"
