"""The reference answer of a row, as text."""

import json
import math
from decimal import Decimal
from typing import Any

from rlx.data.values import structured


def read_answer(cell: Any) -> tuple[str | None, list[str]]:
    """Return the answer as text, and the accepted references if the cell lists several."""
    listed = structured(cell)
    if isinstance(listed, dict) and listed.keys() == {"target"} and _is_list_of_texts(listed["target"]):
        return _text(cell), listed["target"]  # verl's layout for Search-R1
    if isinstance(cell, str) and not _is_list_of_texts(listed):  # [1, 2] is an interval
        listed = cell
    if not isinstance(listed, list):
        return _text(cell), []
    texts = [text for text in map(_text, listed) if text is not None]
    if len(listed) == 1 and isinstance(cell, list):
        return read_answer(listed[0])
    if len(texts) < 2:
        return next(iter(texts), None), []
    is_table = any(isinstance(entry, list | dict) for entry in listed)
    references = [] if is_table else texts
    return _text(cell), references


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(entry, str) for entry in value)


def _text(answer: Any) -> str | None:
    if isinstance(answer, str):
        _, mark, last = answer.rstrip().rpartition("####")  # GSM8K's last line, and not a heading in Markdown
        has_marked_last_line = mark and "\n" not in last.strip()
        return (last if has_marked_last_line else answer).strip() or None
    if isinstance(answer, float):
        return format(Decimal(repr(answer)).normalize(), "f") if math.isfinite(answer) else None
    return None if answer is None else json.dumps(answer)
