"""The rows of one file or one split, before they are checked."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rlx.errors import UserError

NumberedRows = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class RawRows:
    """These are the rows of one file, or of one split of a data set, before they are checked."""

    label: str  # with a row's number after it, this says where the row stands
    stored: NumberedRows  # the rows as the format gives them; data is known by these when a run resumes
    tidy: Callable[[Any], Any] | None = None  # takes off what the format added, such as Parquet's nulls
    name: str = ""  # of the file, among those of its folder or glob; shards have the same one
    skipped: Sequence[str] = ()  # what else that folder or glob holds
    left_out: Iterable[str] = ()  # what the file holds and its rows do not; complete once they are all read

    def stored_and_tidied(self) -> Iterator[tuple[int, Any, Any]]:
        """Yield each row's number, the row as it is stored, and the row as it is meant."""
        for number, row in self.stored:
            try:
                yield number, row, self.tidy(row) if self.tidy else row
            except ValueError as error:
                raise UserError(f"{self.label} {number}: {error}") from None

    @property
    def rows(self) -> NumberedRows:
        return ((number, row) for number, _, row in self.stored_and_tidied())
