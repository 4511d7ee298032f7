"""How a run records the settings that a resume compares, without a secret or the text of a variable.

A text from a variable is recorded as it was written, with a digest of its value. A credential counts for nothing, so
it may be rotated.
"""

import functools
import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from rlx.config.credentials import SHORTEST, credential_spans
from rlx.config.secrets import CONCEALED, REFERENCE, Secrets, map_texts

_WITH_DIGEST = re.compile(r".*\$\{.* \(digest ([0-9a-f]{10})\)", re.DOTALL)
_ROUNDS = 50_000  # a variable may hold a weak password, so each guess at it has to cost time


def recorded(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` are by dotted key. A number stays as it is.

    The credentials in the reward's code join the run's secrets, since an error of that code may quote them.
    """
    code, secrets = settings.get("reward code", ""), Secrets.active()
    in_code = {code[start:end] for start, end in credential_spans(code)}
    in_code = {text for text in in_code if len(text) >= SHORTEST and not text.isalpha()}
    secrets = replace(secrets, literals=sorted(in_code.union(secrets.literals)))
    secrets.activate()
    shown, masked = secrets.concealed(settings), _without_secrets(settings)
    record = {}
    for key, value in masked.items():
        whole = next((source for name, source in secrets.interpolated.items() if key.startswith(f"{name}.")), None)
        if isinstance(value, str | list) and (whole or shown[key] != value):
            record[key] = f"{whole.written if whole else shown[key]} (digest {_digest_of(key, settings[key])})"
        else:
            record[key] = value
    return record


def is_same(key: str, first: Any, second: Any) -> bool:
    """Each may be a value, or what this or an earlier rlx has recorded of one."""
    return first == second or _digest_of(key, first) == _digest_of(key, second)


def comparable(key: str, value: Any) -> Any:
    """The value with one and the same mark in the place of each secret."""
    return map_texts(_without_secrets({key: value})[key], lambda text: re.sub(REFERENCE, CONCEALED, text))


def describe_change(key: str, old: Any, new: Any) -> tuple[Any, Any]:
    """The two values as they may be shown. An earlier rlx recorded a variable's value, and any literal, in clear."""
    if _recorded_digest(new) and not _recorded_digest(old):
        return "another value", new
    return _without_secrets({key: old})[key], new


@functools.cache
def digest(text: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", text.encode(errors="surrogatepass"), b"rlx", _ROUNDS, dklen=5).hex()


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    return replace(Secrets.active(), interpolated={}).concealed(settings)


def _recorded_digest(value: Any) -> str | None:
    return match[1] if isinstance(value, str) and (match := _WITH_DIGEST.fullmatch(value)) else None


def _digest_of(key: str, value: Any) -> str:
    return _recorded_digest(value) or digest(json.dumps([key, comparable(key, value)], default=str))
