"""This module records the settings that a resume compares, without a secret or the text of a variable.

A text from a variable, and whatever is concealed in doubt, is recorded as it is shown, with a digest of its value.
Only a sure credential counts for nothing, so that it may be rotated.
"""

import functools
import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from rlx.config.credentials import Evidence
from rlx.config.secrets import CONCEALED, REFERENCE, Secrets, map_texts, revealed

CODE_KEYS = ("reward code", "plug-in code")  # in an identity, these hold the source of the user's modules

_WITH_DIGEST = re.compile(r".*\s\(digest ([0-9a-f]{10})\)", re.DOTALL)
_ROUNDS = 50_000  # a variable may hold a weak password, so each guess at it has to cost time


def recorded(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the record of `settings`, which are by dotted key. A number stays as it is.

    The credentials in the user's code join the run's secrets, since an error of that code may quote them.
    """
    secrets = Secrets.active().with_those_in("\n".join(settings.get(key, "") for key in CODE_KEYS))
    secrets.activate()
    shown = secrets.concealed(settings)
    record = _without_secrets(settings, Evidence.SURE)
    without_doubtful = _without_secrets(settings)
    for key, value in record.items():
        enclosing_text = secrets.written_above(key)
        if without_doubtful[key] != value or (
            isinstance(value, str | list) and (enclosing_text or shown[key] != value)
        ):
            gap = "\n" if key in CODE_KEYS else " "  # where it cannot become part of a comment
            record[key] = f"{enclosing_text or shown[key]}{gap}(digest {_digest_of(key, settings[key])})"
    return record


def is_same(key: str, first: Any, second: Any) -> bool:
    """Compare two settings. Each may be a value, or what this or an earlier rlx has recorded of one."""
    return first == second or _digest_of(key, first) == _digest_of(key, second)


def comparable(key: str, value: Any) -> Any:
    """Return the value with one and the same mark in the place of each sure credential.

    An earlier rlx recorded a reference for the value of any variable that is named like a secret.
    """
    masked = _without_secrets({key: revealed(value)}, Evidence.SURE)[key]
    return map_texts(masked, lambda text: re.sub(REFERENCE, CONCEALED, text))


def describe_change(key: str, old: Any, new: Any) -> tuple[Any, Any]:
    """Return the two values as they may be shown.

    An earlier rlx recorded a variable's value, and any literal, in clear.
    """
    if _recorded_digest(new) and key not in CODE_KEYS and not _recorded_digest(old):
        return "another value", new
    return _without_secrets({key: old})[key], new


@functools.cache
def digest(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="surrogatepass"), b"rlx", _ROUNDS, dklen=5).hex()


def _without_secrets(settings: dict[str, Any], least: Evidence = Evidence.POSSIBLE) -> dict[str, Any]:
    return replace(Secrets.active(), interpolated={}).concealed(settings, least)


def _recorded_digest(value: Any) -> str | None:
    return match[1] if isinstance(value, str) and (match := _WITH_DIGEST.fullmatch(value)) else None


def _digest_of(key: str, value: Any) -> str:
    return _recorded_digest(value) or digest(json.dumps([key, comparable(key, value)], default=str))
