"""Which parts of a data set's rows and files were read, for the plan."""

from collections import Counter
from collections.abc import Iterable

from rlx.data.columns import ColumnPath, Columns, dotted

_MAX_NAMES = 1000  # each row may have keys of its own


class DataUsage:
    """This is a record of which columns, rows and files were used. Its dicts stand for sets that keep their order."""

    def __init__(self) -> None:
        self._roles: dict[tuple[ColumnPath, str], None] = {}
        self.unread: dict[str, None] = {}  # columns, which are still in `Task.row`
        self.left_out: dict[str, None] = {}  # fields and turns inside the columns that were read
        self.skipped_files: dict[str, None] = {}
        self.skipped_rows = Counter[str]()  # by what they are

    def add(self, columns: Columns) -> None:
        if len(self._roles) < _MAX_NAMES:
            self._roles.update(dict.fromkeys(columns.roles.items()))
        _extend(self.unread, columns.unread())
        _extend(self.left_out, columns.left_out)

    def forget_columns(self) -> None:
        """Begin anew with the columns, for rows that are read in another way. What was skipped stays."""
        self._roles, self.unread = {}, {}
        self.left_out = dict(self.left_out)

    def columns_by_role(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for path, role in self._roles:
            names.setdefault(role, []).append(dotted(path))
        return names


def _extend(names: dict[str, None], more: Iterable[str]) -> None:
    if len(names) < _MAX_NAMES:
        names.update(dict.fromkeys(more))
