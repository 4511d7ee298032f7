"""Tells a broken environment from the odd failure."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from rlx.config.sections import RolloutConfig
from rlx.errors import UserError
from rlx.records import Group
from rlx.rollout.causes import is_unscored

_WHOLE_RUN = ""
_WINDOW = 8  # the rate is taken over so many times rollout.max_failed_groups
_FEWEST_LOST = 32  # episodes; fewer say little about a rate


@dataclass
class _Record:
    lost: deque[int]  # for each of the latest groups, the episodes that failures took out of it
    streak: int = 0  # groups in a row in which every episode failed


class FailureWatch:
    """Stops a run in which whole groups keep failing, or too large a share of the episodes does.

    Each environment is also watched by itself, or a mixture would go on without one that is broken.
    """

    def __init__(self, group_size: int, config: RolloutConfig) -> None:
        self._group_size, self._config = group_size, config
        self._records: dict[str, _Record] = {}

    def after(self, groups: Iterable[Group]) -> Self:
        """A watch that has seen these groups too. Raises once a limit is reached."""
        watch = type(self)(self._group_size, self._config)
        watch._records = {name: replace(record, lost=record.lost.copy()) for name, record in self._records.items()}
        for group in groups:
            if group.outcome != "too_long":
                env = ", ".join(dict.fromkeys(filter(None, [group.task.env, group.task._env_name])))
                for name in dict.fromkeys([env, _WHOLE_RUN]):
                    watch._add(name, group)
        return watch

    def _add(self, name: str, group: Group) -> None:
        limit = self._config.max_failed_groups
        record = self._records.get(name) or self._records.setdefault(name, _Record(deque(maxlen=_WINDOW * limit)))
        record.streak = record.streak + 1 if len(group.failures) == self._group_size else 0
        # A reward that does not apply is meant, and a failure with a fixed reward is trained against.
        errors = [failure for failure in group.failures if not is_unscored(failure)]
        record.lost.append(min(len(errors), self._group_size - len(group.trajectories)))
        if not group.failures:
            return
        where = f", in the environment {name}" if name else ""
        last = f"The last was on {group.task.origin}: {group.failures[-1]}"
        if record.streak >= limit:
            raise UserError(
                f"Every episode of {limit} groups in a row failed (rollout.max_failed_groups){where}. Fix the cause, "
                f"which is shown in full above. {last}"
            )
        lost, played = sum(record.lost), len(record.lost) * self._group_size
        is_telling = lost >= _FEWEST_LOST and sum(map(bool, record.lost)) >= limit
        if is_telling and lost > self._config.max_failure_rate * played:
            raise UserError(
                f"{lost} of the last {played} episodes failed{where}, which is more than rollout.max_failure_rate="
                f"{self._config.max_failure_rate:g} allows. Fix the cause, which is shown in full above. If it is the "
                f"model's doing, give such episodes a reward with rollout.failure_reward. {last}"
            )
