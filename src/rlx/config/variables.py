"""Values that come from `oc.env`: finding them in a config, and reading a stored config that leaves them open."""

import re
from collections.abc import Iterator
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.secrets import KeyPath, Secrets, dotted, map_places, map_texts

_CALL = re.compile(r"(?<!\\)\$\{\s*oc\.env\s*:")
_MARK = "\ue000"  # stands for the $ of a variable, while the other interpolations are resolved
_CHOICES = ("checkpoint.metric", "checkpoint.mode")


def written_with_variables(composed: DictConfig) -> dict[str, str]:
    """By dotted key, the unresolved text of each value that depends on a variable, itself or through other keys."""
    raw, read, written = OmegaConf.to_container(composed), [], {}

    def mark(name: str, *default: Any) -> str:
        read.append(name)
        return f"{_MARK}{{oc.env:{','.join([name, *map(_spelled, default)])}}}"

    OmegaConf.register_new_resolver("rlx.mark", mark, replace=True)
    marked = OmegaConf.create(map_texts(raw, lambda text: _CALL.sub("${rlx.mark:", text)))

    def visit(place: KeyPath, text: Any) -> Any:
        if isinstance(text, str) and "${" in text:
            read.clear()
            try:
                value = _at(marked, place)
            except OmegaConfBaseException:  # a resolver such as oc.decode needs the real value
                value = None
            own_texts = dict(_marked_texts(value, place))
            written.update(own_texts)
            if read and (text.count("${") == len(_CALL.findall(text)) or not own_texts):
                written[dotted(place)] = text
        return text

    map_places(raw, visit)
    return written


def _spelled(default: Any) -> str:
    """A variable's default, so that OmegaConf reads the same again."""
    if not isinstance(default, str):
        return "null" if default is None else str(default)
    if _MARK in default:  # the quotes within another variable's call must stay as they are
        return f'"{default}"'
    is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z/][\w./-]*", default, re.ASCII | re.IGNORECASE)
    return default if is_plain else QuotedString(default, Quote.single).with_quotes()


def _at(config: Any, place: KeyPath) -> Any:
    for name in place:
        config = config[name]
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def _marked_texts(value: Any, place: KeyPath) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and _MARK in value:
        yield dotted(place), value.replace("${", "\\${").replace(_MARK, "$")
    elif isinstance(value, list | dict):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _marked_texts(item, (*place, name))


def plain_values() -> dict[str, Any]:
    """The numbers, truth values and choices that came from variables. A run records them, for its readers."""
    found = {key: source.value for key, source in Secrets.active().interpolated.items()}
    plain = {key: value for key, value in found.items() if isinstance(value, int | float) or key in _CHOICES}
    safe = Secrets().concealed(plain)
    return {key: value for key, value in plain.items() if safe[key] == value}


def with_plain_values(stored: dict[str, Any], plain: dict[str, Any]) -> dict[str, Any]:
    """A stored config, flat or nested, with what `plain_values` gave for it."""
    return map_places(stored, lambda place, value: plain.get(dotted(place), value))
