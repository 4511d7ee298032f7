"""Tells a broken environment from the odd failure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from rlx.errors import UserError
from rlx.records import Group

_WHOLE_RUN = ""


@dataclass(frozen=True)
class FailureStreaks:
    """The latest groups in a row in which every episode failed.

    Each environment is also counted by itself, or a mixture would go on without one that is broken.
    """

    group_size: int
    limit: int
    lengths: Mapping[str, int] = field(default_factory=dict)

    def after(self, groups: Iterable[Group]) -> Self:
        """Raises once a streak reaches the limit."""
        lengths = dict(self.lengths)
        for group in (group for group in groups if group.outcome != "too_long"):
            env = ", ".join(dict.fromkeys(filter(None, [group.task.env, group.task._env_name])))
            for name in dict.fromkeys([env, _WHOLE_RUN]):
                lengths[name] = lengths.get(name, 0) + 1 if len(group.failures) == self.group_size else 0
                if lengths[name] >= self.limit:
                    where = f", in the environment {name}" if name else ""
                    raise UserError(
                        f"Every episode of {self.limit} groups in a row failed (rollout.max_failed_groups){where}. Fix "
                        f"the cause, which is shown in full above. The last was on {group.task.origin}: "
                        f"{group.failures[-1]}"
                    )
        return replace(self, lengths=lengths)
