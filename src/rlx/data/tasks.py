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
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json
from xxhash import xxh3_64_digest

from rlx.config.sections import DataConfig, RowsConfig
from rlx.data import benchmarks, holdout, values
from rlx.data.columns import Columns
from rlx.data.layouts import Example, Layout, NothingToLearn, Prompts, Separator
from rlx.data.media import refuse_media
from rlx.data.parts import Part
from rlx.data.usage import Usage
from rlx.errors import UserError, is_disk_full
from rlx.records import Row, Task

MakeLayout = Callable[[RowsConfig, DataConfig, Columns], Layout]


def line_break() -> str:
    return "\n"


@dataclass(frozen=True)
class Reading:
    """How a run reads the rows of all its sources."""

    data: DataConfig
    layout: MakeLayout | None = None  # of supervised data, whose tasks are not for an environment to play
    part_separator: Separator = line_break  # asked only when a task is used, since it may load a tokenizer


class _Spool:
    """Rows as JSON, end to end. Being a copy, it also keeps a run safe from edits to its data files."""

    def __init__(self) -> None:
        raw = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # open for as long as the tasks live
        weakref.finalize(self, raw.close)
        self.file = io.BufferedWriter(raw, 2**20)
        self.offsets = array("q", [0])
        self.numbers = array("q")
        self.origins = array("i")  # each row's place among the distinct origins
        self.prompt_hashes, self.column_hashes = bytearray(), bytearray()
        self.content = hashlib.sha256()


class TaskOwner(Protocol):
    """What loading asks of an environment."""

    generates_by_default: bool
    reads_prompts: bool

    def name(self, task: Task) -> str: ...

    def check(self, task: Task) -> None: ...

    def generate(self, split: str) -> Iterable[Row]: ...


class TaskSet:
    def __init__(
        self,
        source: str,
        parts: Iterable[Part],
        config: RowsConfig,
        env: TaskOwner,
        reading: Reading,
        name: str | None = None,
    ) -> None:
        """`name` replaces the one that `env` gives the tasks."""
        self._source, self._config, self._env, self._reading, self._name = source, config, env, reading, name
        self.envs: set[str] = set()
        self.usage = Usage()
        self._spool = _Spool()
        self._parts: list[tuple[int, str, Layout]] = []  # its first row's index, label and layout
        self._origins: dict[benchmarks.Origin, int] = {}
        self._benchmarks: dict[int, str] = {}  # by origin; only a validation set has any
        try:
            for part in parts:
                self._add(part)
            self._spool.file.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UserError(f"Cannot index the data: {error.strerror}. Set TMPDIR to a folder with room.") from None
        self.prompt_hashes = np.frombuffer(self._spool.prompt_hashes, np.uint64)
        self._indices: NDArray[np.intp] | range = range(len(self.prompt_hashes))
        self.fingerprint = self._spool.content.hexdigest()[:16]

    def _add(self, part: Part) -> None:
        self.usage.skipped_files.update(dict.fromkeys(part.skipped))
        layout: Layout | None = None
        for number, stored, row in part.both():
            try:
                if not isinstance(row, dict):
                    raise ValueError(f'a row must be an object, such as {{"prompt": ...}}, not {row!r:.40}.')
                encoded = values.encode(row)
                refuse_media(row)
                if layout is None:
                    make = self._reading.layout or (Prompts if self._env.reads_prompts else Layout)
                    layout = make(self._config, self._reading.data, Columns(row))
                    self._parts.append((len(self._spool.numbers), part.label, layout))
                example = layout.read(columns := Columns(row), line_break)
                if not self._reading.layout:
                    self._env.check(task := _task(self._source, example, row, f"{part.label} {number}"))
                    self.envs.add(self._name or self._env.name(task))
                self._identify(layout, example, stored, encoded if stored is row else values.encode(stored))
            except NothingToLearn as what:
                self.usage.skipped_rows[str(what)] += 1
                continue
            except ValueError as error:
                raise UserError(f"{part.label} {number}: {error}") from None
            self.usage.add(columns)
            self._keep(encoded, number, (part.name, row.get(benchmarks.COLUMN)))
        self.usage.left_out.update(dict.fromkeys(part.left_out))

    def _identify(self, layout: Layout, example: Example, stored: Row, encoded: bytes) -> None:
        """Add a row to the fingerprint, and to the hashes that find its copies."""
        spool = self._spool
        spool.content.update(encoded)
        spool.prompt_hashes += xxh3_64_digest(example.prompt_key)
        if self._config.validation_fraction and self._reading.data.hold_out_by == "prompt_column":
            messages = layout.prompt_column(Columns(stored))
            key = example.prompt_key if messages is None else holdout.prompt_key(messages, stored)
            spool.column_hashes += xxh3_64_digest(key)

    def _keep(self, encoded: bytes, number: int, origin: tuple[str, Any]) -> None:
        spool = self._spool
        spool.offsets.append(spool.offsets[-1] + spool.file.write(encoded))
        spool.numbers.append(number)
        file, source = origin
        if len(self._origins) <= benchmarks.MAX_BENCHMARKS:
            key = file, source if isinstance(source, str) else ""
            spool.origins.append(self._origins.setdefault(key, len(self._origins)))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        index = int(self._indices[position])
        start, end = self._spool.offsets[index : index + 2]
        row = from_json(os.pread(self._spool.file.fileno(), end - start, start))
        _, label, layout = self._parts[bisect.bisect(self._parts, index, key=lambda part: part[0]) - 1]
        example = layout.read(Columns(row), self._reading.part_separator)
        task = _task(f"{self._source}:{index}", example, row, f"{label} {self._spool.numbers[index]}")
        task._env_name = self._env.name(task)
        task.env = self._name or task._env_name
        task._benchmark = self._benchmarks[self._spool.origins[index]] if self._benchmarks else ""
        return task

    @property
    def hold_out_hashes(self) -> NDArray[np.uint64]:
        """Tasks with the same one fall on one side of a split."""
        return np.frombuffer(self._spool.column_hashes or self._spool.prompt_hashes, np.uint64)[self._indices]

    @property
    def benchmarks(self) -> list[str]:
        return list(dict.fromkeys(self._benchmarks.values()))

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """The tasks where `mask` is true, under the ids that they have here."""
        return self._at(mask)

    def for_env(self, env: TaskOwner) -> Self:
        """The same tasks for a new instance of their environment, which checks each one as the first did."""
        tasks = copy.copy(self)
        tasks._env = env
        if not self._reading.layout:  # no environment plays supervised rows
            for position in range(len(self)):
                env.check(self[position])
        return tasks

    def by_benchmark(self, max_prompts: int | None) -> Self:
        """These tasks with the names of their benchmarks, and in an order whose first `max_prompts` cover them all."""
        if len(self._origins) > benchmarks.MAX_BENCHMARKS:
            return self
        groups = np.asarray(self._spool.origins, np.intp)[self._indices]
        present, origins = np.unique(groups).tolist(), list(self._origins)
        if len(present) < 2:
            return self
        is_cut = max_prompts is not None and max_prompts < len(self)
        named = self._at(benchmarks.in_proportion(groups)) if is_cut else copy.copy(self)
        names = benchmarks.benchmark_names([origins[group] for group in present])
        prefix = f"{self._name}_" if self._name else ""
        named._benchmarks = {group: prefix + name for group, name in zip(present, names, strict=True)}
        return named

    def _at(self, places: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        subset = copy.copy(self)
        subset._indices = np.asarray(self._indices)[places]
        subset.prompt_hashes = self.prompt_hashes[places]
        subset.fingerprint = hashlib.sha256(self.fingerprint.encode() + places.tobytes()).hexdigest()[:16]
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
