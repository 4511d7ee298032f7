"""Decides which groups may start and which make up a step. A state machine without I/O.

Groups start and are consumed in the order of the data, so short answers cannot overtake long ones. With P groups in a
step and a staleness bound S, at most (S + 1) * P usable groups exist at a time: one that starts under the weights of
step v is therefore trained on by those of step v + S at the latest. S = 0 is synchronous training.
"""

from rlx.records import Group


class Scheduler:
    def __init__(self, groups_per_step: int, max_staleness: int, cursor: int = 0) -> None:
        self._groups_per_step, self._max_staleness = groups_per_step, max_staleness
        self.cursor = cursor  # every place in the order before this one has ended, and none after it
        self.pending: list[Group] = []  # finished without a gap from the cursor on, up to a step's worth
        self._finished: dict[int, Group] = {}  # by place, beyond those
        self._next = cursor
        self._running = 0
        self._usable = 0  # running, or finished and fit to train on
        self._usable_pending = 0
        self._capacity = 0

    def open(self, steps_left: int) -> None:
        """The engine has the current weights, so the groups of one more step may start."""
        self._capacity = min(self._max_staleness + 1, steps_left) * self._groups_per_step

    @property
    def may_start_round(self) -> bool:
        """Synchronous runs replace groups in whole rounds, so that timing cannot change what is batched together."""
        return self._max_staleness > 0 or self._running == 0

    @property
    def rollout_buffer(self) -> dict[int, Group]:
        """By place, the groups that have finished and are not yet taken."""
        return dict(enumerate(self.pending, self.cursor)) | self._finished

    def admit(self) -> int | None:
        """The place in the order of the next group to start, if there is room for one."""
        if self._usable >= self._capacity:
            return None
        self._running += 1
        self._usable += 1
        self._next += 1
        return self._next - 1

    def finish(self, place: int, group: Group) -> None:
        self._running -= 1
        self._usable -= group.outcome != "trained"
        self._finished[place] = group
        self._settle()

    def take(self) -> list[Group] | None:
        """A step's groups, with those passed over among them; None until all have finished."""
        if self._usable_pending < self._groups_per_step:
            return None
        groups, self.pending, self._usable_pending = self.pending, [], 0
        self.cursor += len(groups)
        self._usable -= self._groups_per_step
        self._capacity -= self._groups_per_step  # the room comes back with the new weights
        self._settle()
        return groups

    def _settle(self) -> None:
        while self._usable_pending < self._groups_per_step and self.cursor + len(self.pending) in self._finished:
            self.pending.append(self._finished.pop(self.cursor + len(self.pending)))
            self._usable_pending += self.pending[-1].outcome == "trained"
