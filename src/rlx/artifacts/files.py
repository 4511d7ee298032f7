"""Writing that survives a kill or a full disk: what is there afterwards is whole, old or new."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlx.errors import UserError

_UNFINISHED = ".unfinished"


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with new_file(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines([text] if isinstance(text, str) else text)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """A path to write to, which replaces `path` only once it is complete and on the disk."""
    temporary = unfinished(path)
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore it, or remove {path.parent}.") from None


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) + "\n"


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `path` only once it is complete and on the disk."""
    temporary = unfinished(path)
    shutil.rmtree(temporary, ignore_errors=True)  # left by a kill
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            _sync(written)
        remove_folder(path)
        temporary.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames it first, so that a half-removed folder never bears the name of a whole one."""
    if path.exists():
        shutil.rmtree(path.rename(unfinished(path.with_name(f"{path.name}.old"))))


def sweep_unfinished(folder: Path) -> None:
    for path in folder.glob(f".*{_UNFINISHED}"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


class Journal:
    """A JSONL file that grows by steps, and can be cut back to one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, entries: Iterable[dict[str, Any]]) -> None:
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(map(json_line, entries))
        _sync(self._path)  # before any checkpoint that counts on these entries

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._path.exists():
            with self._path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        yield from [json.loads(line)] if line.endswith(b"\n") else []  # a kill may tear the last
                    except ValueError:
                        raise UserError(f"{self._path}, line {number} is damaged. Remove that line.") from None

    def cut(self, last_step: int) -> None:
        write_text(self._path, (json_line(entry) for entry in self if entry["step"] <= last_step))


def unfinished(path: Path) -> Path:
    """A name for it that the next start of the run sweeps away."""
    return path.with_name(f".{path.name}{_UNFINISHED}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
