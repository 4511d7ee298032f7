"""This module limits how large and how deep a config may be.

Aliases and interpolations count as all that they stand for.
"""

import re
from typing import Any

from rlx.errors import UserError

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 32
MAX_FILES = 64  # that one config inherits from, counting a file each time that it is named

KeyPath = tuple[str, ...]  # the names that lead to a value

# `${a.b}`, `${..b}`, `${a[0]}`, and the same as the argument of those resolvers that look a key up.
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(oc\.(?:select|deprecated|dict\.\w+):\s*'?)?(\.*)([\w.\[\]/-]+)\s*[},']")


class Budget:
    """A budget counts the values of a config while they are visited, and refuses the first that is past a limit."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values = 0
        self._characters = 0

    def spend(self, depth: int, text: str = "") -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise UserError(
                f"{self._source} nests more than {MAX_DEPTH} levels deep, which is the limit. "
                "Flatten it, or remove the value that refers to itself."
            )
        for count, limit, unit in ((self._values, MAX_VALUES, "values"), (self._characters, MAX_BYTES, "characters")):
            if count > limit:
                raise UserError(
                    f"{self._source} holds more than {limit:,} {unit}, counting what its aliases and interpolations "
                    "stand for, and that is the limit. Keep data in a file of its own."
                )


def check_brackets(text: str, source: str) -> None:
    """Refuse deep nesting in Hydra's or OmegaConf's grammar, whose parsers call themselves for each bracket."""
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        if depth > MAX_DEPTH:
            raise UserError(f"{source} nests more than {MAX_DEPTH} levels of brackets, which is the limit. Flatten it.")


def check_interpolations(values: dict[str, Any], source: str) -> None:
    """Measure a config as it will be once it is resolved, without resolving it."""
    budget = Budget(source)

    def visit(value: Any, path: KeyPath, depth: int) -> None:
        budget.spend(depth, value if isinstance(value, str) else "")
        for name, child in _children(value).items():
            visit(child, (*path, name), depth + 1)
        if not isinstance(value, str):
            return
        for resolver, dots, key in _REFERENCE.findall(value):
            start = path[: -len(dots)] if dots else ()
            target, target_path = _find(values, (*start, *re.findall(r"[\w/-]+", key)))
            is_within_text = not resolver and not value.startswith("${oc.") and not _REFERENCE.fullmatch(value)
            if isinstance(target, dict) and is_within_text:
                raise UserError(
                    f"{'.'.join(path)}: ${{{dots}{key}}} would put that whole section of the config into the text. "
                    f"To keep these characters, write \\${{{dots}{key}}}."
                )
            visit(target, target_path, depth + 1)

    visit(values, (), 0)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(name): child for name, child in value.items()} if isinstance(value, dict) else {}


def _find(values: Any, path: KeyPath) -> tuple[Any, KeyPath]:
    """Return the value at a path, or the interpolation that the path leads through. OmegaConf reports a missing key."""
    for index, name in enumerate(path):
        if isinstance(values, str):
            return values, path[:index]
        if isinstance(values, list):
            values = values[int(name)] if re.fullmatch(r"[0-9]{1,9}", name) and int(name) < len(values) else None
        else:
            values = values.get(name) if isinstance(values, dict) else None
    return values, path
