"""A table of text, which the report and rlx.status both show."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """The notes stand below the table, and say what it leaves out."""

    title: str
    headers: list[str]
    rows: list[list[str]]
    notes: list[str]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
