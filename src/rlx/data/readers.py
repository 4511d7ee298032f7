"""Rows from a file. Its content decides the format, not its name."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlx.data import text, values
from rlx.data.raw_rows import NumberedRows, RawRows
from rlx.data.tables import IsHeader, read_table
from rlx.errors import UserError

_ARRAY = re.compile(r'(\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*)?\[')
_SPACE = re.compile(r"\s*")
_ARROW_FORMATS = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_GIT_LFS = "version https://git-lfs."


def read_file(path: Path, is_header: IsHeader) -> RawRows:
    """Return the rows of a file. `is_header` tells a table's header from the titles above it."""
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and rlx reads its data more than once. Save it to a file.")
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    for signature, kind in _ARROW_FORMATS.items():
        if start.startswith(signature):
            from rlx.data.arrow import read_arrow_file  # pyarrow is slow to import

            return read_arrow_file(path, kind)
    if start.startswith(_OLD_EXCEL):
        raise UserError(f"{path} is a spreadsheet. Save it as CSV.")
    text.check_compression(path)
    filled_lines = (line.strip() for line in text.lines(path, in_pieces=True) if line.strip())
    head = list(itertools.islice(filled_lines, 2))
    if not head:
        raise UserError(f"{path} is empty.")
    if head[0].startswith(_GIT_LFS):
        raise UserError(f"{path} only points to a file in Git LFS. Fetch that with `git lfs pull`.")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    named_jsonl = bool({".jsonl", ".ndjson"} & suffixes)
    if head[0][0] not in "{[" and not named_jsonl and ".json" not in suffixes:
        return read_table(path, is_header)
    array = head[0][0] == "[" or (_ARRAY.match(head[0]) and not named_jsonl)
    if len(head) == 1 or array or head[0][-1] in "{[,":
        return RawRows(f"{path}, line", _json(path), values.as_json)
    return RawRows(f"{path}, line", _jsonl(path))


def _jsonl(path: Path) -> NumberedRows:
    for number, line in enumerate(text.lines(path), 1):
        if line.isspace():
            continue
        try:
            yield number, values.parse_json(line)
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}") from None


def _json(path: Path) -> NumberedRows:
    """Yield the rows of a JSON array, of an object that wraps one, or of objects that follow each other."""
    scanner = _JsonScanner(path)
    wrapper = scanner.take(_ARRAY)
    while not scanner.has_ended() and not (wrapper and scanner.next_is("]")):
        yield scanner.line, scanner.take_value()
        scanner.take(re.compile(","))
    if wrapper and not (scanner.take(re.compile(r"\]\s*\}" if wrapper[1] else r"\]")) and scanner.has_ended()):
        raise scanner.invalid("Expecting the end of the array, and then of the file", scanner.line)


class _JsonScanner:
    """This scanner reads a JSON file of any size value by value, with at least one row's worth of it in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = text.lines(path, in_pieces=True)
        self._text = ""
        self._position = 0
        self._has_all = False  # whether the text in memory reaches the end of the file
        self.line = 1
        self._move_to(0)

    def has_ended(self) -> bool:
        return self._position == len(self._text)

    def next_is(self, mark: str) -> bool:
        return self._text.startswith(mark, self._position)

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._position):
            self._move_to(match.end())
        return match

    def take_value(self) -> Any:
        where = f"{self._path}, line {self.line}"
        try:
            value, end = json.JSONDecoder().raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            is_cut = error.pos - self._position > text.MAX_ROW_CHARS or error.msg.startswith("Unterminated string")
            if is_cut and not self._has_all:
                raise UserError(f"{where}: {text.too_large()}") from None
            raise self.invalid(error.msg, self.line + self._text.count("\n", self._position, error.pos)) from None
        except RecursionError:
            raise UserError(f"{where}: {values.TOO_DEEP}") from None
        except ValueError:
            raise UserError(f"{where}: {values.TOO_MANY_DIGITS}") from None
        self._move_to(end)
        return value

    def invalid(self, cause: str, line: int) -> UserError:
        return UserError(f"{self._path}, line {line}: not valid JSON ({cause}). Fix the file there.")

    def _move_to(self, position: int) -> None:
        """Moves to this position, and on past any white space."""
        while True:
            position = _SPACE.match(self._text, position).end()  # type: ignore[union-attr]  # it matches nothing too
            self.line += self._text.count("\n", self._position, position)
            self._position = position
            if self._has_all or len(self._text) - position > text.MAX_ROW_CHARS:
                return
            self._text = "".join([self._text[position:], *self._more()])
            self._position = position = 0

    def _more(self) -> Iterator[str]:
        size = 0
        for piece in self._pieces:
            yield piece
            size += len(piece)
            if size > text.MAX_ROW_CHARS:
                return
        self._has_all = True
