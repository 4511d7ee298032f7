"""This module finds the values that come from `oc.env` in a config, and reads a stored config that leaves them open."""

import re
from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.secrets import KeyPath, Secrets, dotted, map_texts, map_values

_CALL = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:")
_MARK = "\ue000"  # stands for the $ of a variable, while the other interpolations are resolved
_CHOICES = ("checkpoint.metric", "checkpoint.mode")


def written_with_variables(composed: DictConfig) -> dict[str, str]:
    """Return the unresolved text of each key that depends on a variable, itself or through other keys."""
    raw = OmegaConf.to_container(composed)
    read: list[str] = []  # the variables that the value at hand has read
    written = {}

    def mark(name: str, *default: Any) -> str:
        read.append(name)
        return f"{_MARK}{{oc.env:{','.join([name, *map(_spelled, default)])}}}"

    OmegaConf.register_new_resolver("rlx.mark", mark, replace=True)
    marked = OmegaConf.create(map_texts(raw, lambda text: _CALL.sub("${rlx.mark:", text)))

    def visit(key_path: KeyPath, text: Any) -> Any:
        if isinstance(text, str) and "${" in text:
            read.clear()
            try:
                value = _at(marked, key_path)
            except OmegaConfBaseException:  # a resolver such as oc.decode needs the real value
                value = None
            texts_with_variables = dict(_marked_texts(value, key_path))
            written.update(texts_with_variables)
            if read and (text.count("${") == len(_CALL.findall(text)) or not texts_with_variables):
                written[dotted(key_path)] = text
        return text

    map_values(raw, visit)
    return written


def _spelled(default: Any) -> str:
    """Return a variable's default, so that OmegaConf reads the same again."""
    if not isinstance(default, str):
        return "null" if default is None else str(default)
    if _MARK in default:  # the quotes within another variable's call must stay as they are
        return f'"{default}"'
    is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z/][\w./-]*", default, re.ASCII | re.IGNORECASE)
    return default if is_plain else QuotedString(default, Quote.single).with_quotes()


def _at(config: Any, key_path: KeyPath) -> Any:
    for name in key_path:
        config = config[name]
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def _marked_texts(value: Any, key_path: KeyPath) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and _MARK in value:
        yield dotted(key_path), value.replace("${", "\\${").replace(_MARK, "$")
    elif isinstance(value, list | dict):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _marked_texts(item, (*key_path, name))


def plain_values() -> dict[str, Any]:
    """Return the numbers, truth values and choices that came from variables. A run records them, for its readers."""
    found = {key: source.value for key, source in Secrets.active().interpolated.items()}
    plain = {key: value for key, value in found.items() if isinstance(value, int | float) or key in _CHOICES}
    safe = Secrets().concealed(plain)
    return {key: value for key, value in plain.items() if safe[key] == value}


def with_plain_values(stored: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config, flat or nested, with what `plain_values` gave for it."""
    return map_values(stored, lambda key_path, value: plain.get(dotted(key_path), value))
