"""The endless order of a run's tasks. A position in it, the cursor, is one integer, so resuming it is trivial."""

import logging
import math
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
    """An order maps a cursor to a task, shuffled anew in each epoch. Each source of a mixture has its own epochs."""

    def __init__(self, tasks: Tasks, seed: int, shuffle: bool) -> None:
        self.tasks = tasks
        self._seed = seed
        self._shuffle = shuffle
        self._sets, self._weights = (tasks.sets, tasks.weights) if isinstance(tasks, Mixture) else ([tasks], [])
        self._permuted: dict[int, tuple[int, NDArray[np.int64]]] = {}  # by source, its latest epoch's

    def at(self, cursor: int) -> tuple[int, Task]:
        """Return the epoch and the task at this cursor."""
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
        return math.ceil(saved["cursor"] / saved["tasks"]) * len(self.tasks)


class OverlongPromptLimit:
    """This is a count of the prompts in a row that were too long. It ends the search where no task fits."""

    def __init__(self, order: Order, remedy: str) -> None:
        self._limit = min(len(order.tasks), _MAX_TOO_LONG)
        self._remedy = remedy
        self._ids: set[str] = set()  # since the last task that fitted

    def note(self, task: Task, fits: bool) -> None:
        if fits:
            self._ids.clear()
            return
        self._ids.add(task.id)
        if len(self._ids) >= self._limit:
            raise UserError(f"All of {len(self._ids)} prompts are too long, such as {task.origin}. {self._remedy}")
