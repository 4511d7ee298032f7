"""The batches and the validation set of supervised training."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlx.config.schema import Config
from rlx.data.mixture import Tasks
from rlx.data.order import Order, OverlongPromptLimit
from rlx.errors import UserError
from rlx.records import Task, TaskOutcome, TrainingSample

_REMEDY = "Raise model.max_seq_len, and for a masked model generation.max_new_tokens, or shorten the rows."

Tokenize = Callable[[Task], TrainingSample | None]  # None if the row is too long


@dataclass(frozen=True)
class SupervisedBatch:
    """This is what one step trains on."""

    samples: list[TrainingSample]
    tasks: list[TaskOutcome]  # those of the samples, and those that were passed over between them


class SupervisedBatches:
    """This tokenizes the training rows in the order of the data, a batch at a time."""

    def __init__(self, order: Order, tokenize: Tokenize, batch_size: int, state: dict[str, Any]) -> None:
        """`state` is what `state()` returned at the last checkpoint, or empty."""
        self._order = order
        self._tokenize = tokenize
        self._batch_size = batch_size
        self._cursor = order.cursor_of(state)
        self._too_long = OverlongPromptLimit(order, _REMEDY)
        self.carried: dict[str, Any] = {}  # further entries of the state, saved with the position in the data

    def state(self) -> dict[str, Any]:
        return self._order.state(self._cursor) | self.carried

    async def next_batch(self) -> SupervisedBatch:
        batch = SupervisedBatch([], [])
        while len(batch.samples) < self._batch_size:
            await asyncio.sleep(0)  # so that a signal is heard
            epoch, task = self._order.at(self._cursor + len(batch.tasks))
            sample = self._tokenize(task)
            self._too_long.note(task, fits=sample is not None)
            batch.tasks.append(TaskOutcome(task, epoch, "trained" if sample else "too_long"))
            if sample:
                batch.samples.append(sample)
        self._cursor += len(batch.tasks)
        return batch


@dataclass(frozen=True)
class TokenizedRows:
    """These are the validation rows that fit the model."""

    samples: list[TrainingSample]
    subsets: dict[str, list[int]]  # the indices of the samples, by the prefix of their metrics, such as val/env/math
    too_long: int  # rows that were left out


class SupervisedValidationSet:
    """This holds the validation rows, which are tokenized when they are first needed."""

    def __init__(self, config: Config, tasks: Tasks, tokenize: Tokenize) -> None:
        self._config = config
        self._tasks = tasks
        self._tokenize = tokenize
        self._tokenized: TokenizedRows | None = None

    async def tokenized(self) -> TokenizedRows:
        if self._tokenized is None:
            self._tokenized = await self._tokenize_all()
        return self._tokenized

    async def _tokenize_all(self) -> TokenizedRows:
        indices = self._config.validation.indices(len(self._tasks))
        samples: list[TrainingSample] = []
        subsets: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            await asyncio.sleep(0)  # so that a signal is heard
            task = self._tasks[index]
            if (sample := self._tokenize(task)) is None:
                continue
            subsets["val"].append(len(samples))
            if task.env in self._config.data.sources:
                subsets[f"val/env/{task.env}"].append(len(samples))
            if task._benchmark:
                subsets[f"val/benchmark/{task._benchmark}"].append(len(samples))
            samples.append(sample)
        if not samples:
            raise UserError(f"Every validation row is too long. {_REMEDY}")
        return TokenizedRows(samples, subsets, too_long=len(indices) - len(samples))
