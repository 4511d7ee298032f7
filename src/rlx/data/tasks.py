"""The tasks of one source: checked once, then read by index from a temporary file, so that size costs no memory."""

import bisect
import copy
import hashlib
import io
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json, to_json
from xxhash import xxh3_64_digest

from rlx.config.sections import RowsConfig
from rlx.data import text
from rlx.data.columns import Columns, WholeRows
from rlx.data.sources import Part
from rlx.errors import UserError, is_disk_full
from rlx.records import Row, Task


class _Spool:
    """Rows as JSON, end to end. Being a copy, it also keeps a run safe from edits to its data files."""

    def __init__(self) -> None:
        raw = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # open for as long as the tasks live
        weakref.finalize(self, raw.close)
        self.file = io.BufferedWriter(raw, 2**20)
        self.offsets = array("q", [0])
        self.numbers = array("q")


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
        reader: type[WholeRows] | None = None,
        name: str | None = None,
    ) -> None:
        """With a `reader`, the tasks are not for `env` to play. `name` replaces the one that `env` gives them."""
        self._source, self._env, self._reader, self._name = source, env, reader, name
        self.envs: set[str] = set()
        self._spool = _Spool()
        self._parts: list[tuple[int, str, WholeRows]] = []  # its first row's index, label and columns
        self._content, prompts = hashlib.sha256(), bytearray()
        try:
            for part in parts:
                self._add(part, config, prompts)
            self._spool.file.flush()
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise UserError(f"Cannot index the data: {error.strerror}. Set TMPDIR to a folder with room.") from None
        self.prompt_hashes = np.frombuffer(prompts, np.uint64)
        self._indices: NDArray[np.intp] | range = range(len(self.prompt_hashes))
        self.fingerprint = self._content.hexdigest()[:16]

    def _add(self, part: Part, config: RowsConfig, prompts: bytearray) -> None:
        spool = self._spool
        columns: WholeRows | None = None
        for number, row in part.rows:
            try:
                if not isinstance(row, dict):
                    raise ValueError(f'a row must be an object, such as {{"prompt": ...}}, not {row!r:.40}.')
                if columns is None:
                    columns = (self._reader or (Columns if self._env.reads_prompts else WholeRows))(config, row)
                    self._parts.append((len(spool.numbers), part.label, columns))
                messages, answer = columns.read(row)
                if not self._reader:
                    self._env.check(task := Task(self._source, "", messages, answer, row, f"{part.label} {number}"))
                    self.envs.add(self._name or self._env.name(task))
                encoded = to_json(row, fallback=str, bytes_mode="base64")
                if len(encoded) > text.MAX_ROW_CHARS and len(encoded.decode()) > text.MAX_ROW_CHARS:
                    raise ValueError(text.too_large())
            except ValueError as error:
                raise UserError(f"{part.label} {number}: {error}") from None
            spool.offsets.append(spool.offsets[-1] + spool.file.write(encoded))
            spool.numbers.append(number)
            self._content.update(encoded)
            prompts += xxh3_64_digest(
                messages[0]["content"].encode() if len(messages) == 1 else to_json(messages or row)
            )

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, position: int) -> Task:
        index = int(self._indices[position])
        start, end = self._spool.offsets[index : index + 2]
        row = from_json(os.pread(self._spool.file.fileno(), end - start, start))
        _, label, columns = self._parts[bisect.bisect(self._parts, index, key=lambda part: part[0]) - 1]
        messages, answer = columns.read(row)
        origin = f"{label} {self._spool.numbers[index]}"
        task = Task(
            f"{self._source}:{index}", "", columns.dress(messages), answer, row, origin, columns.continuations(row)
        )
        task._env_name = self._env.name(task)
        task.env = self._name or task._env_name
        return task

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """The tasks where `mask` is true, under the ids that they have here."""
        subset = copy.copy(self)
        subset._indices = np.asarray(self._indices)[mask]
        subset.prompt_hashes = self.prompt_hashes[mask]
        subset.fingerprint = hashlib.sha256(self.fingerprint.encode() + mask.tobytes()).hexdigest()[:16]
        return subset

    def __str__(self) -> str:
        return f"{len(self):,} tasks ({self._parts[0][2]})"
