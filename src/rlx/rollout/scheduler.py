"""Decides which groups may start and which make up a step. A state machine without I/O.

Groups start and are consumed in the order of the data, so short answers cannot overtake long ones. With P groups in a
step and a staleness bound S, at most (S + 1) * P usable groups exist at a time: one that starts under the weights of
step v is therefore trained on by those of step v + S at the latest. S = 0 is synchronous training.
"""

from collections.abc import Callable

from rlx.records import Group


class Scheduler:
    """The scheduler knows each group by its index in the endless order of the data."""

    def __init__(
        self,
        groups_per_step: int,
        max_staleness: int,
        cursor: int = 0,
        keeps_place: Callable[[Group], bool] = lambda _: False,
    ) -> None:
        """A group that is not scored is replaced by the next, unless it `keeps_place`, which makes its step smaller."""
        self._keeps_place = keeps_place
        self._groups_per_step = groups_per_step
        self._max_staleness = max_staleness
        self.cursor = cursor  # every group before this one has been handed over, and none after it
        self.pending: list[Group] = []  # finished without a gap from the cursor on, up to a step's worth
        self._finished: dict[int, Group] = {}  # by index, beyond those
        self._next = cursor
        self._running = 0
        self._usable = 0  # running, or finished and with a place in a step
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
        """These are the groups that have finished and are not yet taken, by their index."""
        return dict(enumerate(self.pending, self.cursor)) | self._finished

    def admit(self) -> int | None:
        """Return the index of the next group to start, if there is room for one."""
        if self._usable >= self._capacity:
            return None
        self._running += 1
        self._usable += 1
        self._next += 1
        return self._next - 1

    def finish(self, index: int, group: Group) -> None:
        self._running -= 1
        self._usable -= not self._has_place(group)
        self._finished[index] = group
        self._extend_pending()

    def take(self) -> list[Group] | None:
        """Return a step's groups, with those passed over among them, or None until all have finished."""
        if self._usable_pending < self._groups_per_step:
            return None
        groups, self.pending, self._usable_pending = self.pending, [], 0
        self.cursor += len(groups)
        self._usable -= self._groups_per_step
        self._capacity -= self._groups_per_step  # the room comes back with the new weights
        self._extend_pending()
        return groups

    def _extend_pending(self) -> None:
        while self._usable_pending < self._groups_per_step and self.cursor + len(self.pending) in self._finished:
            self.pending.append(self._finished.pop(self.cursor + len(self.pending)))
            self._usable_pending += self._has_place(self.pending[-1])
            is_full = self._usable_pending == self._groups_per_step
            if is_full and not any(group.outcome == "scored" for group in self.pending):
                # A step needs something to train on, so these give up their places.
                self._usable -= self._usable_pending
                self._usable_pending = 0

    def _has_place(self, group: Group) -> bool:
        return group.outcome == "scored" or self._keeps_place(group)
