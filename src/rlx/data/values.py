"""The values of a row as JSON, within the limits on size and nesting."""

import ast
import math
import re
import warnings
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from rlx.data import text

# pydantic's parser sets these two.
TOO_DEEP = "nested deeper than the limit of 200 levels. Flatten or remove the row."
TOO_MANY_DIGITS = "a number has more than the limit of 4,300 digits. Put it in quotes, or remove the row."

_MAX_PYTHON_CHARS = 2**20  # Python's parser takes some hundred bytes for each character
# The closing quote is optional, or text that lacks it would be scanned again from each escaped quote.
_PYTHON_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")


def parse_json(document: str | bytes) -> Any:
    try:
        return from_json(document)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ValueError(TOO_DEEP) from None
        if "number out of range" in str(error):
            raise ValueError(TOO_MANY_DIGITS) from None
        cause = str(error).replace("line 1 column", "column").partition(" at line 2")[0]
        raise ValueError(f"not valid JSON ({cause}). Fix or remove the line.") from None


def as_json(row: Any) -> Any:
    """Return the row with only such values as JSON has.

    A date becomes text, and an object without a text is refused.
    """
    try:
        encoded = to_json(row, fallback=_plain_value, bytes_mode="base64")
    except ValueError as error:
        if "Circular reference" in str(error):
            raise ValueError(TOO_DEEP) from None
        if "surrogates not allowed" in str(error):
            raise ValueError("the text holds half of a character's \\u escape pair. Complete or remove it.") from None
        raise ValueError(str(error).rpartition("ValueError: ")[2]) from None
    check_size(encoded)
    return parse_json(encoded)


def encode(row: Any) -> bytes:
    """Return the bytes of a row that `as_json` has accepted.

    A run's fingerprint is taken of them, so they must not change.
    """
    encoded = to_json(row, fallback=str, bytes_mode="base64")
    check_size(encoded)
    return encoded


def check_size(encoded: bytes) -> None:
    if len(encoded) > text.MAX_ROW_CHARS and len(encoded.decode()) > text.MAX_ROW_CHARS:
        raise ValueError(text.too_large())


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # item() would turn a float32's 0.1 into 0.10000000149
    if hasattr(value, "tolist"):
        return value.tolist()
    has_text = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])  # the last, object, gives the repr
    if not has_text or " at 0x" in str(value):
        raise ValueError(
            f"the row holds an object of type {type(value).__name__}, which JSON cannot hold. "
            "Give text, numbers, lists and dicts, or remove the column."
        )
    return str(value)  # such as a fraction


def structured(cell: Any) -> Any:
    """Return the list or the object that a cell spells, in JSON or as pandas writes one to CSV. Any other cell as it
    is.
    """
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return from_json(cell)
    except ValueError:
        if len(cell) > _MAX_PYTHON_CHARS:
            return cell
    try:
        with warnings.catch_warnings(action="error"):  # a backslash that Python would not have written
            value = ast.literal_eval(_with_commas(cell.strip()))
        return as_json(value) if isinstance(value, list | dict) else cell
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):  # what literal_eval raises on text
        return cell


def _with_commas(cell: str) -> str:
    """Return the cell with commas between its strings. NumPy writes ['1' '2'], which Python would read as ['12']."""
    return _PYTHON_STRING.sub(lambda match: f"{match[1]}, " if match[2] else match[1], cell)


def is_empty(value: Any) -> bool:
    """Return whether a cell holds nothing. pandas writes NaN for that."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return value is None
