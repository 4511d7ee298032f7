"""The tasks of one source: checked once, then read by index from a temporary file, so that size costs no memory."""

import bisect
import copy
import hashlib
import io
import os
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json
from xxhash import xxh3_64_digest

from rlx.config.sections import DataConfig, RowsConfig
from rlx.data import benchmarks, holdout, values
from rlx.data.columns import Columns
from rlx.data.layouts import Example, NothingToLearn, PromptAndAnswer, RowLayout, Separator
from rlx.data.media import refuse_media
from rlx.data.played_rows import PlayedRows
from rlx.data.raw_rows import RawRows
from rlx.data.usage import DataUsage
from rlx.errors import UserError, is_disk_full
from rlx.records import Row, Task

MakeLayout = Callable[[RowsConfig, DataConfig, Columns], RowLayout]


def line_break() -> str:
    return "\n"


@dataclass(frozen=True)
class ReadOptions:
    """These options say how a run reads the rows of all its sources."""

    data: DataConfig
    layout: MakeLayout | None = None  # of supervised data, whose tasks are not for an environment to play
    part_separator: Separator = line_break  # asked only when a task is used, since it may load a tokenizer


class _RowStore:
    """The row store is a temporary file of rows as JSON. Being a copy, it keeps a run safe from edits to its data."""

    def __init__(self) -> None:
        raw = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # open for as long as the tasks live
        weakref.finalize(self, raw.close)
        self.file = io.BufferedWriter(raw, 2**20)
        self.offsets = array("q", [0])
        self.numbers = array("q")
        self.origins = array("i")  # each row's index among the distinct origins
        self.prompt_hashes, self.column_hashes = bytearray(), bytearray()
        self.content = hashlib.sha256()


class TaskOwner(Protocol):
    """A task owner is an environment, as far as the loading of data needs to know one."""

    generates_by_default: bool
    reads_prompts: bool

    def name(self, task: Task) -> str: ...

    def check(self, task: Task) -> None: ...

    def generate(self, split: str) -> Iterable[Row]: ...


class TaskSet:
    """A task set is the checked tasks of one split of one source, which are read by index."""

    def __init__(
        self,
        source: str,
        raw_rows: Iterable[RawRows],
        config: RowsConfig,
        env: TaskOwner,
        options: ReadOptions,
        name: str | None = None,
    ) -> None:
        """`name` replaces the one that `env` gives the tasks."""
        self._source = source
        self._config = config
        self._env = env
        self._options = options
        self._name = name
        self.envs: set[str] = set()
        self.usage = DataUsage()
        self._store = _RowStore()
        self._files: list[tuple[int, str, RowLayout]] = []  # of each: its first row's index, its label and its layout
        self._origins: dict[benchmarks.Origin, int] = {}
        self._benchmarks: dict[int, str] = {}  # by origin; only a validation set has any
        try:
            for raw in raw_rows:
                self._add(raw)
            self._store.file.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UserError(f"Cannot index the data: {error.strerror}. Set TMPDIR to a folder with room.") from None
        self.prompt_hashes = np.frombuffer(self._store.prompt_hashes, np.uint64)
        self._indices: NDArray[np.intp] | range = range(len(self.prompt_hashes))
        self.fingerprint = self._store.content.hexdigest()[:16]

    def _add(self, raw: RawRows) -> None:
        self.usage.skipped_files.update(dict.fromkeys(raw.skipped))
        layout: RowLayout | None = None
        for number, stored, row in raw.stored_and_tidied():
            try:
                if not isinstance(row, dict):
                    raise ValueError(f'a row must be an object, such as {{"prompt": ...}}, not {row!r:.40}.')
                encoded = values.encode(row)
                refuse_media(row)
                if layout is None:
                    make = self._options.layout or (PromptAndAnswer if self._env.reads_prompts else RowLayout)
                    layout = make(self._config, self._options.data, Columns(row))
                    self._files.append((len(self._store.numbers), raw.label, layout))
                columns = Columns(row)
                example = layout.read(columns, line_break)
                if not self._options.layout:
                    task = _task(self._source, example, row, f"{raw.label} {number}")
                    self._env.check(task)
                    self.envs.add(self._name or self._env.name(task))
                self._identify(layout, example, stored, encoded if stored is row else values.encode(stored))
            except NothingToLearn as what:
                self.usage.skipped_rows[str(what)] += 1
                continue
            except ValueError as error:
                raise UserError(f"{raw.label} {number}: {error}") from None
            self.usage.add(columns)
            self._keep(encoded, number, (raw.name, row.get(benchmarks.COLUMN)))
        self.usage.left_out.update(dict.fromkeys(raw.left_out))

    def _identify(self, layout: RowLayout, example: Example, stored: Row, encoded: bytes) -> None:
        """Add a row to the fingerprint, and to the hashes that find its copies."""
        store = self._store
        store.content.update(encoded)
        store.prompt_hashes += xxh3_64_digest(example.prompt_key)
        if self._config.validation_fraction and self._options.data.hold_out_by == "prompt_column":
            messages = layout.prompt_column(Columns(stored))
            key = example.prompt_key if messages is None else holdout.prompt_key(messages, stored)
            store.column_hashes += xxh3_64_digest(key)

    def _keep(self, encoded: bytes, number: int, origin: tuple[str, Any]) -> None:
        store = self._store
        store.offsets.append(store.offsets[-1] + store.file.write(encoded))
        store.numbers.append(number)
        file, source = origin
        if len(self._origins) <= benchmarks.MAX_BENCHMARKS:
            key = file, source if isinstance(source, str) else ""
            store.origins.append(self._origins.setdefault(key, len(self._origins)))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        index = int(self._indices[position])
        row, layout, origin = self._stored(index)
        example = layout.read(Columns(row), self._options.part_separator)
        task = _task(f"{self._source}:{index}", example, row, origin)
        task._env_name = self._env.name(task)
        task.env = self._name or task._env_name
        task._benchmark = self._benchmarks[self._store.origins[index]] if self._benchmarks else ""
        return task

    def _stored(self, index: int) -> tuple[Row, RowLayout, str]:
        """Return a row, with the layout of its file and its place there."""
        start, end = self._store.offsets[index : index + 2]
        row = from_json(os.pread(self._store.file.fileno(), end - start, start))
        _, label, layout = self._files[bisect.bisect(self._files, index, key=lambda file: file[0]) - 1]
        return row, layout, f"{label} {self._store.numbers[index]}"

    @property
    def hold_out_hashes(self) -> NDArray[np.uint64]:
        """Return a hash for each task. Tasks with the same one fall on one side of a split."""
        return np.frombuffer(self._store.column_hashes or self._store.prompt_hashes, np.uint64)[self._indices]

    @property
    def benchmarks(self) -> list[str]:
        return list(dict.fromkeys(self._benchmarks.values()))

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return the tasks where `mask` is true, under the ids that they have here."""
        return self._subset(mask)

    def for_env(self, env: TaskOwner) -> Self:
        """Return the same tasks for a new instance of their environment, which checks each one as the first did."""
        tasks = copy.copy(self)
        tasks._env = env
        if not self._options.layout:  # no environment plays supervised rows
            for position in range(len(self)):
                env.check(self[position])
        return tasks

    @property
    def is_played(self) -> bool:
        """Return whether these are tasks for an environment, as opposed to supervised rows."""
        return not self._options.layout

    def as_played(self, answer_key: str | None) -> Self:
        """Return these supervised rows as checked tasks for their environment, under the same ids."""
        tasks = copy.copy(self)
        tasks._options = replace(self._options, layout=None)
        tasks._files = [(first, label, PlayedRows(layout, answer_key)) for first, label, layout in self._files]
        tasks.envs, tasks.usage = set(), copy.copy(self.usage)
        tasks.usage.forget_columns()
        for index in map(int, self._indices):
            row, layout, origin = tasks._stored(index)
            columns = Columns(row)
            try:
                task = _task(self._source, layout.read(columns, line_break), row, origin)
                self._env.check(task)
            except ValueError as error:  # data.answer_key names the demonstration here
                problem = str(error).replace("data.answer_key", "validation.answer_key")
                raise UserError(f"{origin}: validation.by_reward cannot score this row: {problem}") from None
            tasks.envs.add(self._name or self._env.name(task))
            tasks.usage.add(columns)
        return tasks

    def by_benchmark(self, max_prompts: int | None) -> Self:
        """These tasks with the names of their benchmarks, and in an order whose first `max_prompts` cover them all."""
        if len(self._origins) > benchmarks.MAX_BENCHMARKS:
            return self
        groups = np.asarray(self._store.origins, np.intp)[self._indices]
        present = np.unique(groups).tolist()
        origins = list(self._origins)
        if len(present) < 2:
            return self
        is_cut = max_prompts is not None and max_prompts < len(self)
        named = self._subset(benchmarks.in_proportion(groups)) if is_cut else copy.copy(self)
        names = benchmarks.benchmark_names([origins[group] for group in present])
        prefix = f"{self._name}_" if self._name else ""
        named._benchmarks = {group: prefix + name for group, name in zip(present, names, strict=True)}
        return named

    def _subset(self, selection: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        subset = copy.copy(self)
        subset._indices = np.asarray(self._indices)[selection]
        subset.prompt_hashes = self.prompt_hashes[selection]
        subset.fingerprint = hashlib.sha256(self.fingerprint.encode() + selection.tobytes()).hexdigest()[:16]
        return subset


def _task(id: str, example: Example, row: Row, origin: str) -> Task:
    return Task(
        id,
        "",
        example.messages,
        example.answer,
        row,
        origin,
        example.continuations,
        tools=example.tools,
        _references=example.references,
    )
