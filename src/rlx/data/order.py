"""The endless order of a run's tasks. A place in it is one integer, so that resuming it is trivial."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlx.data.mixture import Mixture, Tasks, interleaved
from rlx.errors import UserError
from rlx.records import Task
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

_MAX_TOO_LONG = 10_000  # in a row; a large file is not tokenized to its end to learn that nothing fits


class Order:
    """Each source of a mixture goes through its own epochs."""

    def __init__(self, tasks: Tasks, seed: int, shuffle: bool) -> None:
        self.tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._sets, self._weights = (tasks.sets, tasks.weights) if isinstance(tasks, Mixture) else ([tasks], [])
        self._permuted: dict[int, tuple[int, NDArray[np.int64]]] = {}  # by source, its latest epoch's

    def at(self, cursor: int) -> tuple[int, Task]:
        """The epoch and the task at this place."""
        source, count = interleaved(cursor, self._weights) if self._weights else (0, cursor)
        tasks = self._sets[source]
        epoch, position = divmod(count, len(tasks))
        if not self._shuffle:
            return epoch, tasks[position]
        if source not in self._permuted or self._permuted[source][0] != epoch:
            # RandomState, because numpy promises that its stream never changes.
            generator = np.random.RandomState((derive_seed(self._seed, "order", epoch) + source) % 2**32)
            self._permuted[source] = epoch, generator.permutation(len(tasks))
        return epoch, tasks[self._permuted[source][1][position]]

    def state(self, cursor: int) -> dict[str, Any]:
        return {"train": {"cursor": cursor, "tasks": len(self.tasks), "content": self.tasks.fingerprint}}

    def cursor_of(self, state: dict[str, Any]) -> int:
        if not (saved := state.get("train")):
            return 0
        if saved["content"] == self.tasks.fingerprint:
            return saved["cursor"]
        log.warning("The training data has changed, so a new epoch starts at its beginning.")
        return -(-saved["cursor"] // saved["tasks"]) * len(self.tasks)


class TooLong:
    """Ends the search for a task that fits, where there is none."""

    def __init__(self, order: Order, remedy: str) -> None:
        self._limit, self._remedy = min(len(order.tasks), _MAX_TOO_LONG), remedy
        self._ids: set[str] = set()  # since the last task that fitted

    def note(self, task: Task, fits: bool) -> None:
        if fits:
            self._ids.clear()
            return
        self._ids.add(task.id)
        if len(self._ids) >= self._limit:
            raise UserError(f"All of {len(self._ids)} prompts are too long, such as {task.origin}. {self._remedy}")
