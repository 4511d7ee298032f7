"""Rows from a file. Its content decides the format, not its name."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from rlx.data import text
from rlx.errors import UserError, first_line

Numbered = Iterator[tuple[int, Any]]

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_ARRAY = re.compile(r'(\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*)?\[')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_SPACE = re.compile(r"\s*")


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[str, Numbered]:
    """What the rows are numbered by ("line" or "row"), and the rows. `is_header` finds a table's header."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if magic == b"PAR1":
        return "row", _parquet(path)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{path} is a zip archive or a spreadsheet. Unpack it, or save it as CSV.")
    head = list(itertools.islice(filter(None, map(str.strip, text.lines(path, in_pieces=True))), 2))
    if not head:
        raise UserError(f"{path} is empty.")
    named_jsonl = bool({".jsonl", ".ndjson"} & set(path.suffixes))
    if head[0][0] not in "{[" and not named_jsonl and ".json" not in path.suffixes:
        return "line", _table(path, is_header)
    array = head[0][0] == "[" or (_ARRAY.match(head[0]) and not named_jsonl)
    spread = len(head) == 1 or array or head[0][-1] in "{[,"
    return "line", _json(path) if spread else _jsonl(path)


def _jsonl(path: Path) -> Numbered:
    for number, line in enumerate(text.lines(path), 1):
        if line.isspace():
            continue
        try:
            yield number, from_json(line)
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column").partition(" at line 2")[0]
            raise UserError(f"{path}, line {number}: not valid JSON ({cause}). Fix or remove the line.") from None


def _json(path: Path) -> Numbered:
    """An array of rows, an object that wraps one, or objects that follow each other."""
    document = "".join(text.lines(path, in_pieces=True))
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip_space(position: int) -> int:
        return _SPACE.match(document, position).end()  # type: ignore[union-attr]  # it matches nothing too

    position = skip_space(0)
    wrapper = _ARRAY.match(document, position)
    position = skip_space(wrapper.end()) if wrapper else position
    try:
        if wrapper and document[position : position + 1] == "]":
            return
        while position < len(document) and not (wrapper and document[position] == "]"):
            line, counted = line + document.count("\n", counted, position), position
            row, position = decoder.raw_decode(document, position)
            yield line, row
            position = skip_space(position)
            position = skip_space(position + document.startswith(",", position))
        if wrapper and "".join(document[position:].split()) != ("]}" if wrapper[1] else "]"):
            raise json.JSONDecodeError("Expecting the end of the array, and then of the file", document, position)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Fix the file there.") from None


def _table(path: Path, is_header: Callable[[list[str]], bool]) -> Numbered:
    skipped, delimiter = _find_header(path, is_header)
    csv.field_size_limit(text.MAX_ROW_CHARS)
    lines = itertools.islice(text.lines(path), skipped, None)
    # TSV is often written without quoting, and a stray quote would then swallow rows.
    # If all lines have as many tabs, no row spans two.
    tabs = (
        {line.count("\t") for line in itertools.islice(text.lines(path), skipped, None) if line.strip()}
        if delimiter == "\t"
        else set()
    )
    by_line = len(tabs) == 1 and tabs != {0}
    reader = csv.reader(
        lines, delimiter=delimiter, strict=True, quoting=csv.QUOTE_NONE if by_line else csv.QUOTE_MINIMAL
    )
    records = (list(map(_unquoted, cells)) for cells in reader) if by_line else reader
    number = skipped + 1
    try:
        header = [name.strip() for name in next(records)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{path}, line {number}: two columns are named {repeated[0]}. Rename one.")
        number = skipped + reader.line_num + 1
        for cells in records:
            if "".join(cells[len(header) :]).strip():
                raise UserError(
                    f"{path}, line {number}: {len(cells)} fields, but the header has {len(header)}. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            if "".join(cells).strip() and cells != header:
                padded = itertools.zip_longest(header, cells[: len(header)], fillvalue="")
                yield number, {name: cell for name, cell in padded if name}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Check the quotes of this row.") from None


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell


def _find_header(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """How many lines, such as a title, stand above the header, and the delimiter."""
    candidates = []
    for index, line in enumerate(itertools.islice(text.lines(path), _MAX_TITLE_LINES)):
        if line.strip():
            split = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in _DELIMITERS}
            delimiter = max(split, key=lambda delimiter: len(split[delimiter]))
            if len(split[delimiter]) == 1 and ".tsv" in path.suffixes:
                delimiter = "\t"
            if is_header([name.strip() for name in split[delimiter]]):
                return index, delimiter
            candidates.append((index, delimiter))
    return candidates[0] if candidates else (0, ",")


def _parquet(path: Path) -> Numbered:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
