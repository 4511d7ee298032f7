"""Rows from CSV and TSV, as people and spreadsheets write them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlx.data import text
from rlx.data.raw_rows import NumberedRows, RawRows
from rlx.errors import UserError
from rlx.records import Row

IsHeader = Callable[[list[str]], bool]

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_COLUMNS = 2**14  # a spreadsheet's limit
_FENCE = "```"  # ends a table that was copied from Markdown
_RULE = re.compile(r"[:-]{3,}")  # under the header of such a table
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')


@dataclass(frozen=True)
class _Header:
    """This is what a table's header line shows of its format."""

    titles: int  # how many lines stand above it
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter, as when the table was typed


def read_table(path: Path, is_header: IsHeader) -> RawRows:
    csv.field_size_limit(text.MAX_ROW_CHARS)
    header = _find_header(path, is_header)
    unnamed: dict[str, None] = {}
    tidy = _without_padding if header.is_spaced else None
    return RawRows(f"{path}, line", _rows(path, header, unnamed), tidy, left_out=unnamed)


def _without_padding(row: Row) -> Row:
    return {name: cell.strip(" ") for name, cell in row.items()}


def _rows(path: Path, header: _Header, unnamed: dict[str, None]) -> NumberedRows:
    """Yield the rows below the header. The columns that hold something and have no name are added to `unnamed`."""
    records = _records(path, header)
    number, cells = next(records)
    names = [name.strip() for name in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}, line {number}: two columns are named {repeated[0]}. Rename one.")
    nameless = [index for index, name in enumerate(names) if not name]
    filled: list[str] = []  # the cells of the latest row that are not empty
    for number, cells in records:
        if "".join(cells[len(names) :]).strip():
            raise UserError(
                f"{path}, line {number}: {len(cells)} fields, but the header has {len(names)}. "
                f"Put quotes around text that holds {header.delimiter!r}, with no space before the first."
            )
        stripped = [cell.strip() for cell in cells]
        is_rule = header.delimiter == "|" and _RULE.fullmatch("".join(stripped))
        if "".join(stripped) in ("", _FENCE) or stripped == names or is_rule:
            continue
        last = number
        filled = [cell for cell in stripped if cell]
        for index in nameless:
            if index < len(stripped) and stripped[index]:
                unnamed[f"column {index + 1} (no name)"] = None
        padded = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        yield number, {name: cell for name, cell in padded if name}
    if filled and _TOTAL.fullmatch(filled[0]) and not any(map(str.isalpha, "".join(filled[1:]))):
        raise UserError(f"{path}, line {last}: this last row looks like a spreadsheet's totals. Remove it.")


def _records(path: Path, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the header's cells and then each row's, with the number of the line on which they begin."""
    number = header.titles + 1
    size = 0

    def lines() -> Iterator[str]:
        return itertools.islice(text.lines(path), header.titles, None)

    def limited_lines() -> Iterator[str]:
        nonlocal size
        for line in lines():
            size += len(line)
            if size > text.MAX_ROW_CHARS:
                raise UserError(f"{path}, line {number}: {text.too_large()}")
            yield line

    # TSV is often written without quoting, and a stray quote would then swallow rows.
    # If all lines have as many tabs, no row spans two.
    tabs = {line.count("\t") for line in lines() if line.strip()} if header.delimiter == "\t" else set()
    by_line = len(tabs) == 1 and tabs != {0}
    if by_line and (start := _quoted_line_break(lines())):
        raise UserError(
            f"{path}, line {header.titles + start}: a quote opens here and closes on a later line, yet each line has "
            "all the columns, so they may be one row or several. Save the file as CSV or JSONL."
        )
    spaced_quote = re.compile(rf'{re.escape(header.delimiter)} +"')
    reader = csv.reader(
        limited_lines(),
        delimiter=header.delimiter,
        strict=True,
        quoting=csv.QUOTE_NONE if by_line else csv.QUOTE_MINIMAL,
        skipinitialspace=header.is_spaced and any(map(spaced_quote.search, lines())),
    )
    try:
        for cells in reader:
            yield number, list(map(_unquoted, cells)) if by_line else cells
            number = header.titles + reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Check the quotes of this row.") from None


def _quoted_line_break(lines: Iterator[str]) -> int | None:
    """Return where a TSV is sound with quoting too, the first line of a row that then spans several."""
    reader = csv.reader(lines, delimiter="\t", strict=True)
    first = None
    start = 1
    widths = set()
    try:
        for cells in reader:
            if not cells:  # an empty line
                continue
            widths.add(len(cells))
            if first is None and any("\n" in cell for cell in cells):
                first = start
            start = reader.line_num + 1
    except csv.Error:
        return None
    return first if len(widths) == 1 else None


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell


def _find_header(path: Path, is_header: IsHeader) -> _Header:
    candidates = []
    for index, line in enumerate(itertools.islice(text.lines(path), _MAX_TITLE_LINES)):
        if not line.strip():
            continue
        split = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS}
        delimiter = max(split, key=lambda mark: len(split[mark]))
        if len(split[delimiter]) == 1 and ".tsv" in path.suffixes:
            delimiter = "\t"
        if len(split[delimiter]) > _MAX_COLUMNS:
            raise UserError(f"{path}, line {index + 1}: more than the limit of {_MAX_COLUMNS:,} columns. Remove some.")
        inner = line.removesuffix("|\n")  # Markdown closes a row with a bar
        is_spaced = 0 < inner.count(delimiter) == inner.count(f"{delimiter} ")
        candidates.append(_Header(index, delimiter, is_spaced))
        if is_header([name.strip() for name in split[delimiter]]):
            return candidates[-1]
    if not candidates:
        raise UserError(f"{path} has no header in its first {_MAX_TITLE_LINES} lines. Remove the empty ones.")
    return candidates[0]
