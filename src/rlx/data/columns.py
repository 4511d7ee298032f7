"""Finds the columns of a row by name, and keeps track of those that were read."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlx.data.values import is_empty, structured
from rlx.errors import suggest
from rlx.records import Row

ColumnPath = tuple[str | int, ...]  # the keys and indices that lead to a value

_MAX_SUGGESTIONS = 200


class Columns:
    """This is a view of one row that finds its columns by name, and records which of them were read.

    A name may be in any case and have any separator between words, and a dot in it reaches into a nested value.
    """

    def __init__(self, row: Row) -> None:
        self.row = row
        self._header = _header(tuple(row))
        self.roles: dict[ColumnPath, str] = {}  # what each value that was taken stands for
        self.left_out: list[str] = []  # parts of those values that nothing reads

    def find(self, names: Sequence[str]) -> str | None:
        """Return the first of these names that the row has."""
        return next((name for name in names if self.path(name)), None)

    def choose(self, key: str, chosen: str | None, usual: Sequence[str]) -> str | None:
        """Return the name that the user chose under this key of the config, or else the first usual one that the row
        has.
        """
        if chosen and not self.path(chosen):
            raise ValueError(f"{key}={chosen} is not a column. {suggest(chosen, self.names())}")
        return chosen or self.find(usual)

    def path(self, name: str) -> ColumnPath:
        """Return the keys and indices that lead to this column. It is empty if the row has no such column."""
        path = self._header[name]
        return _descend(self.row, _split(name))[0] if path is None else path

    def peek(self, name: str | None) -> Any:
        """Return the column's value, or None. Unlike `take`, this does not count as reading it."""
        return self._look_up(name)[1] if name else None

    def take(self, name: str, role: str) -> Any:
        """Return the column's value, which is recorded as read in this role."""
        path, value = self._look_up(name)
        if path:
            self.roles.setdefault(path, role)
        return value

    def name_in_row(self, name: str) -> str:
        """Return the name as the row has it."""
        return dotted(self.path(name)) or name

    def names(self) -> list[str]:
        names = []
        for name in _names(self.row, ()):
            names.append(name)
            if len(names) == _MAX_SUGGESTIONS:
                break
        return names

    def unread(self) -> list[str]:
        """Return the columns that hold something and were not taken. Of one that was taken in part, the other parts."""
        if all((name,) in self.roles for name in self.row):
            return []
        return list(self._unread(self.row, ()))

    def _unread(self, value: Any, above: ColumnPath) -> Iterator[str]:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            path = (*above, key)
            if path in self.roles or is_empty(inner):
                continue
            if any(taken[: len(path)] == path for taken in self.roles):
                yield from self._unread(structured(inner), path)
            elif isinstance(key, int):
                yield f"the rest of {dotted(above)}"
            else:
                yield dotted(path)

    def _look_up(self, name: str) -> tuple[ColumnPath, Any]:
        if (path := self._header[name]) is None:
            return _descend(self.row, _split(name))
        return (path, self.row[path[0]]) if path else (path, None)


class _Header(dict[str, tuple[str, ...] | None]):
    """A header maps names to paths, for all rows with the same columns. None means that it depends on the row."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__({name: (name,) for name in names})
        self._folded = _by_folded_name(names)

    def __missing__(self, name: str) -> tuple[str, ...] | None:
        keys = _split(name)
        if (key := self._folded.get(_fold(name))) is not None:
            self[name] = (key,)
        elif any(_fold(".".join(keys[:count])) in self._folded for count in range(1, len(keys))):
            self[name] = None
        else:
            self[name] = ()
        return self[name]


_header = functools.lru_cache(maxsize=64)(_Header)


def dotted(path: ColumnPath) -> str:
    return ".".join(map(str, path))


@functools.lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return "".join(character for character in name.casefold() if character not in " _-")


@functools.lru_cache(maxsize=64)
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {_fold(name): name for name in names}


@functools.lru_cache(maxsize=256)
def _split(name: str) -> tuple[str, ...]:
    return tuple(re.sub(r"\[(-?\d+)\]", r".\1", name).split("."))


def _descend(value: Any, keys: Sequence[str]) -> tuple[ColumnPath, Any]:
    """Return the path and the value that these keys lead to. A key may hold dots itself, as in a flattened table."""
    value = structured(value)
    for count in range(len(keys), 0, -1):
        if (key := _key_in(value, ".".join(keys[:count]))) is None:
            continue
        if count == len(keys):
            return (key,), value[key]
        path, inner = _descend(value[key], keys[count:])
        if path:
            return (key, *path), inner
    return (), None


def _key_in(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return name if name in value else _by_folded_name(tuple(value)).get(_fold(name))
    if isinstance(value, list) and re.fullmatch(r"-?\d+", name) and -len(value) <= int(name) < len(value):
        return int(name) % len(value)
    return None


def _names(value: Any, above: ColumnPath) -> Iterator[str]:
    """Yield the dotted names in a value, those of a level before those inside it.

    Of a list, only the first entry counts.
    """
    entries = list(value.items()) if isinstance(value, dict) else list(enumerate(value[:1]))
    for key, _ in entries:
        yield dotted((*above, key))
    for key, inner in entries:
        if isinstance(inner, dict | list):
            yield from _names(inner, (*above, key))
