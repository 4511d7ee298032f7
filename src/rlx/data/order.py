"""The endless order of a run's tasks. A place in it is one integer, so that resuming it is trivial."""

import numpy as np
from numpy.typing import NDArray

from rlx.data.tasks import TaskSet
from rlx.records import Task
from rlx.seeds import derive_seed


class Order:
    def __init__(self, tasks: TaskSet, seed: int, shuffle: bool) -> None:
        self.tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self._permuted: tuple[int, NDArray[np.int64]] | None = None

    def at(self, cursor: int) -> tuple[int, Task]:
        """The epoch and the task at this place."""
        epoch, position = divmod(cursor, len(self.tasks))
        if not self._shuffle:
            return epoch, self.tasks[position]
        if self._permuted is None or self._permuted[0] != epoch:
            # RandomState, because numpy promises that its stream never changes.
            generator = np.random.RandomState(derive_seed(self._seed, "order", epoch) % 2**32)
            self._permuted = epoch, generator.permutation(len(self.tasks))
        return epoch, self.tasks[self._permuted[1][position]]
