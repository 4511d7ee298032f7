"""Tells a broken environment from the odd failure."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from rlx.config.sections import RolloutConfig
from rlx.errors import UserError
from rlx.records import Group
from rlx.rollout.causes import is_unscored

_ALL_ENVS = ""
_WINDOW = 8  # the rate is taken over so many times rollout.max_failed_groups
_FEWEST_LOST = 32  # episodes; fewer say little about a rate


@dataclass
class _History:
    """This is the recent history of failures in one environment, or in the run as a whole."""

    lost: deque[int]  # for each of the latest groups, the episodes that failures took out of it
    streak: int = 0  # groups in a row in which every episode failed


class FailureTracker:
    """This watch stops a run in which entire groups keep failing, or too large a share of the episodes does.

    Each environment is also watched by itself, or a mixture would go on without one that is broken.
    """

    def __init__(self, group_size: int, config: RolloutConfig) -> None:
        self._group_size = group_size
        self._config = config
        self._histories: dict[str, _History] = {}

    def after(self, groups: Iterable[Group]) -> Self:
        """Return a watch that has seen these groups too. Raises once a limit is reached."""
        watch = type(self)(self._group_size, self._config)
        watch._histories = {
            name: replace(history, lost=history.lost.copy()) for name, history in self._histories.items()
        }
        for group in groups:
            if group.outcome not in ("too_long", "skipped"):
                # In a mixture, the source's name and the environment's name for the task may differ.
                names = [name for name in (group.task.env, group.task._env_name) if name]
                env = ", ".join(dict.fromkeys(names))
                for name in dict.fromkeys([env, _ALL_ENVS]):
                    watch._add(name, group)
        return watch

    def _add(self, name: str, group: Group) -> None:
        limit = self._config.max_failed_groups
        history = self._histories.setdefault(name, _History(deque(maxlen=_WINDOW * limit)))
        history.streak = history.streak + 1 if len(group.failures) == self._group_size else 0
        # A reward that does not apply is meant, and a failure with a fixed reward is trained against.
        errors = [failure for failure in group.failures if not is_unscored(failure)]
        history.lost.append(min(len(errors), self._group_size - len(group.trajectories)))
        if not group.failures:
            return
        where = f", in the environment {name}" if name else ""
        last = f"The last was on {group.task.origin}: {group.failures[-1]}"
        if history.streak >= limit:
            raise UserError(
                f"Every episode of {limit} groups in a row failed (rollout.max_failed_groups){where}. Fix the cause, "
                f"which is shown in full above. {last}"
            )
        lost = sum(history.lost)
        played = len(history.lost) * self._group_size
        affected_groups = sum(count > 0 for count in history.lost)
        has_enough_data = lost >= _FEWEST_LOST and affected_groups >= limit
        if has_enough_data and lost > self._config.max_failure_rate * played:
            raise UserError(
                f"{lost} of the last {played} episodes failed{where}, which is more than rollout.max_failure_rate="
                f"{self._config.max_failure_rate:g} allows. Fix the cause, which is shown in full above. If it is the "
                f"model's doing, give such episodes a reward with rollout.failure_reward. {last}"
            )
