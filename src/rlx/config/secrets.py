"""Keeps secrets out of all that is saved or shown. A secret is the value of a variable that is named like one."""

import copy
import os
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar

T = TypeVar("T")

SECRET_NAME = r"\w*(?:KEY|TOKEN|SECRET|PASSWORD)"
REFERENCE = rf"\$\{{oc\.env:({SECRET_NAME})\}}"
_SHORTEST = 8  # a shorter value, such as "1", would match text that has nothing to do with it


def is_secret(name: str, value: str) -> bool:
    return bool(re.fullmatch(SECRET_NAME, name)) and len(value) >= _SHORTEST


def concealed(value: T) -> T:
    """A copy that names each secret's variable in its place, as a recipe would."""
    secrets = {text: name for name, text in os.environ.items() if is_secret(name, text)}
    if not secrets:
        return value
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))
    return map_texts(value, lambda text: pattern.sub(lambda match: f"${{oc.env:{secrets[match[0]]}}}", text))


def revealed(value: T) -> T:
    return map_texts(value, lambda text: re.sub(REFERENCE, lambda match: os.environ.get(match[1], match[0]), text))


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy with every string changed, through dataclasses, mappings and lists."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {name: map_texts(item, change) for name, item in value.items()}
    if is_dataclass(value):
        vars(value := copy.copy(value)).update(map_texts(vars(value), change))
    return value
