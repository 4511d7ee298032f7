"""This module holds what rlx adds to OmegaConf's `${...}`: arithmetic, and a way to keep these characters as text."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from omegaconf import OmegaConf

_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": lambda *terms: sum(terms),
    "sub": lambda first, second: first - second,
    "mul": lambda *factors: math.prod(factors),
    "div": lambda dividend, divisor: dividend / divisor,
    "min": min,
    "max": max,
}

# What follows `${` in a line of shell is an interpolation only if no shell would take it, as in `${run.name}`. The
# shell's `${max:-4}` and `${sub:0:3}` stay its own.
INTERPOLATION_IN_SHELL_LINE = (
    rf"\w*\.[\w.-]+[}}:]|hydra:[a-z]|now:%|(?:{'|'.join(_ARITHMETIC)}): *(?:\$\{{|-?[\d.]+ *,)"
)


def register_arithmetic() -> None:
    """Let a config say `${mul:${vars.length},2}`."""
    for name, operation in _ARITHMETIC.items():
        OmegaConf.register_new_resolver(name, partial(_calculate, operation), replace=True)


def _calculate(operation: Callable[..., float], *operands: Any) -> float:
    """A variable's value is text, and a key that takes an integer refuses 256.0, so both are converted."""
    result = operation(*(operand if isinstance(operand, int) else float(operand) for operand in operands))
    return int(result) if float(result).is_integer() else result


def escape_interpolations(text: str, unless_followed_by: str = "(?!)") -> str:
    """Spell a text so that OmegaConf resolves it to itself. A `${` before the regular expression is left as it is."""
    return re.sub(rf"(\\*)\$\{{(?!{unless_followed_by})", r"\1\1\\${", text)
