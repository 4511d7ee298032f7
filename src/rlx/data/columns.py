"""Finds the columns of a row by name, and keeps track of those that were read."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlx.data.values import is_empty, structured
from rlx.errors import suggest
from rlx.records import Row

Steps = tuple[str | int, ...]  # the keys and indices that lead to a value

_MAX_SUGGESTIONS = 200


class Columns:
    """One row. A name may be in any case and have any separator between words, and a dot in it reaches inside."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self._header = _header(tuple(row))
        self.roles: dict[Steps, str] = {}  # what each value that was taken stands for
        self.left_out: list[str] = []  # parts of those values that nothing reads

    def find(self, names: Sequence[str]) -> str | None:
        """The first of these names that the row has."""
        return next((name for name in names if self.steps(name)), None)

    def choose(self, key: str, chosen: str | None, usual: Sequence[str]) -> str | None:
        """The name that the user chose under this key of the config, or else the first usual one that the row has."""
        if chosen and not self.steps(chosen):
            raise ValueError(f"{key}={chosen} is not a column. {suggest(chosen, self.names())}")
        return chosen or self.find(usual)

    def steps(self, name: str) -> Steps:
        """Empty if the row has no such column."""
        steps = self._header[name]
        return _descend(self.row, _split(name))[0] if steps is None else steps

    def peek(self, name: str | None) -> Any:
        return self._look_up(name)[1] if name else None

    def take(self, name: str, role: str) -> Any:
        steps, value = self._look_up(name)
        if steps:
            self.roles.setdefault(steps, role)
        return value

    def spelled(self, name: str) -> str:
        """The name as the row has it."""
        return dotted(self.steps(name)) or name

    def names(self) -> list[str]:
        names = []
        for name in _names(self.row, ()):
            names.append(name)
            if len(names) == _MAX_SUGGESTIONS:
                break
        return names

    def unread(self) -> list[str]:
        """The columns that hold something and were not taken. Of one that was taken in part, the other parts."""
        if all((name,) in self.roles for name in self.row):
            return []
        return list(self._unread(self.row, ()))

    def _unread(self, value: Any, above: Steps) -> Iterator[str]:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            steps = (*above, key)
            if steps in self.roles or is_empty(inner):
                continue
            if any(taken[: len(steps)] == steps for taken in self.roles):
                yield from self._unread(structured(inner), steps)
            elif isinstance(key, int):
                yield f"the rest of {dotted(above)}"
            else:
                yield dotted(steps)

    def _look_up(self, name: str) -> tuple[Steps, Any]:
        if (steps := self._header[name]) is None:
            return _descend(self.row, _split(name))
        return steps, self.row[steps[0]] if steps else None


class _Header(dict[str, tuple[str, ...] | None]):
    """For rows with the same columns, where each name leads. None where that depends on what a row holds."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__({name: (name,) for name in names})
        self._folded = _by_folded_name(names)

    def __missing__(self, name: str) -> tuple[str, ...] | None:
        words = _split(name)
        if (key := self._folded.get(_fold(name))) is not None:
            self[name] = (key,)
        elif any(_fold(".".join(words[:count])) in self._folded for count in range(1, len(words))):
            self[name] = None
        else:
            self[name] = ()
        return self[name]


_header = functools.lru_cache(maxsize=64)(_Header)


def dotted(steps: Steps) -> str:
    return ".".join(map(str, steps))


@functools.lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return "".join(character for character in name.casefold() if character not in " _-")


@functools.lru_cache(maxsize=64)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {_fold(name): name for name in names}


@functools.lru_cache(maxsize=256)
def _split(name: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", name).split("."))


def _descend(value: Any, words: Sequence[str]) -> tuple[Steps, Any]:
    """A key may hold dots itself, as the columns of a flattened table do."""
    value = structured(value)
    for count in range(len(words), 0, -1):
        if (key := _key_in(value, ".".join(words[:count]))) is None:
            continue
        if count == len(words):
            return (key,), value[key]
        steps, inner = _descend(value[key], words[count:])
        if steps:
            return (key, *steps), inner
    return (), None


def _key_in(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return name if name in value else _by_folded_name(tuple(value)).get(_fold(name))
    if isinstance(value, list) and re.fullmatch(r"-?\d+", name) and -len(value) <= int(name) < len(value):
        return int(name) % len(value)
    return None


def _names(value: Any, above: Steps) -> Iterator[str]:
    """Those of a level come before those inside it. Of a list, only the first entry is named."""
    entries = list(value.items()) if isinstance(value, dict) else list(enumerate(value[:1]))
    for key, _ in entries:
        yield dotted((*above, key))
    for key, inner in entries:
        if isinstance(inner, dict | list):
            yield from _names(inner, (*above, key))
