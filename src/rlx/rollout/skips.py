"""Ends the search for a task where the environment skips them all."""

from typing import NamedTuple

from rlx.errors import UserError
from rlx.records import Group

BY_CURRICULUM = "algorithm.curriculum"  # the reason that the ledger gives for its skips


class _Streak(NamedTuple):
    """A streak is a range of tasks in the order of the data, none of which gave episodes."""

    first: int
    last: int
    skips: int  # by the environment; the others were too long, or passed over by the curriculum


class SkipLimit:
    """This counts the environment's skips in a row. It goes by the order of the data, since skips finish first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streaks: dict[int, _Streak] = {}  # each by its first index and by its last

    def note(self, index: int, group: Group) -> None:
        """Take the group at this index into account, and raise once the limit is reached."""
        if group.outcome not in ("skipped", "too_long"):
            return
        is_from_env = group.outcome == "skipped" and group.skip_reason != BY_CURRICULUM
        nothing = _Streak(index, index, 0)
        before, after = self._streaks.pop(index - 1, nothing), self._streaks.pop(index + 1, nothing)
        streak = _Streak(before.first, after.last, before.skips + int(is_from_env) + after.skips)
        self._streaks[streak.first] = self._streaks[streak.last] = streak
        if streak.skips >= self._limit:
            reason = f" ({group.skip_reason})" if is_from_env and group.skip_reason else ""
            raise UserError(
                f"The environment raised rlx.Skip on {self._limit} tasks in a row (rollout.max_skipped_groups), "
                f"around {group.task.origin}{reason}. Have it play some task at every step, or raise that key."
            )

    def forget_before(self, cursor: int) -> None:
        self._streaks = {index: streak for index, streak in self._streaks.items() if streak.last >= cursor}
