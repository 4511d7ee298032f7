"""This module conceals the command line's secrets, for the resume command and for the records of other tools."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from rlx.config.secrets import REFERENCE, Secrets


def secrets_in(arguments: Sequence[str]) -> Secrets:
    """Return the secrets that can be known before the config is composed."""
    parsed = [_parsed(argument) for argument in arguments]
    return Secrets.of({override.key_or_group: _values(override) for override in parsed if override})


def redacted_arguments(arguments: Sequence[str], secrets: Secrets | None = None) -> list[str]:
    """Conceal the secrets, by default the run's, so that Hydra can still read each argument.

    The others stay as typed.
    """
    secrets = replace(secrets or Secrets.active(), interpolated={})
    safe = []
    for argument in arguments:
        if not (override := _parsed(argument)):
            safe.append(secrets.concealed(argument))
            continue
        key, values = override.key_or_group, _values(override)
        changed = [secrets.concealed({key: value})[key] for value in values]
        safe.append(
            argument if changed == values else f"{argument.partition('=')[0]}={','.join(map(_spelled, changed))}"
        )
    return safe


def _parsed(argument: str) -> Override | None:
    """Parse an override. Return None for a flag, and for whatever else is no override."""
    try:
        return OverridesParser.create().parse_override(argument) if "=" in argument else None
    except HydraException:
        return None


def _values(override: Override) -> list[Any]:
    """Return the one value, or each that a sweep lists. A range or a glob holds no secret."""
    if override.is_choice_sweep() and "glob(" not in str(override.input_line):
        return [_unquoted(value) for value in override.sweep_iterator()]
    return [] if override.is_sweep_override() else [override.value()]


def _unquoted(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {name: _unquoted(item) for name, item in value.items()}
    return value.text if isinstance(value, QuotedString) else value


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_spelled(item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    needs_no_quotes = re.fullmatch(rf"{REFERENCE}|%\w+%", value)
    return value if needs_no_quotes else QuotedString(value, Quote.double).with_quotes()
