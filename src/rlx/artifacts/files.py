"""Writing that survives a kill or a full disk: what is there afterwards is complete, old or new."""

import glob
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlx.errors import UserError

_UNFINISHED, _REPLACED = ".unfinished", ".replaced"


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with new_file(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines([text] if isinstance(text, str) else text)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only once it is complete and on the disk."""
    temporary = unfinished(path)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def new_file_of_other_process(path: Path) -> Iterator[Path]:
    """Yield a path that another process writes and syncs, and which then replaces `path`.

    It lies in a folder that goes when the block ends, so a writer that is late or is killed leaves nothing behind.
    """
    scratch = unfinished(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    scratch.mkdir()
    try:
        yield scratch / path.name
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore it from a copy.") from None


def json_line(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str) + "\n"


@contextmanager
def new_folder(path: Path, kept: Callable[[Path], Iterable[str]] = lambda _: ()) -> Iterator[Path]:
    """Yield a folder to fill, which takes the name `path` only once it is complete and on the disk.

    If a folder has that name already, the new one takes over those of its files that `kept` lists.
    """
    _recover(path)
    for leftover in path.parent.glob(unfinished(path.with_name(f"{glob.escape(path.name)}.*")).name):  # of a kill
        _remove(leftover)
    # The random part keeps out the ranks of a run that has lost this folder, and does not know it yet.
    temporary = unfinished(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for name in kept(path) if path.exists() else ():
            if not os.path.lexists(temporary / name):
                (temporary / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path / name, temporary / name, follow_symlinks=False)
        for written in (*temporary.rglob("*"), temporary):
            if not written.is_symlink():
                sync(written)
        if os.path.lexists(path):
            path.rename(_replaced(path))
        temporary.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        _recover(path)


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}{_REPLACED}")


def _recover(path: Path) -> None:
    """End a replacement: the earlier folder goes if the new one has come, and gets its name back if not."""
    earlier = _replaced(path)
    if not os.path.lexists(earlier):
        return
    if os.path.lexists(path):
        remove_folder(earlier)
    else:
        earlier.rename(path)


def remove_folder(path: Path) -> None:
    """Removes a folder. It is renamed first, so that a half-removed one never bears the name of a complete one."""
    if os.path.lexists(path):
        _remove(path.rename(unfinished(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def sweep_unfinished(folder: Path) -> None:
    for path in folder.glob(f".*{_REPLACED}"):
        _recover(path.with_name(path.name[1:].removesuffix(_REPLACED)))
    for path in folder.glob(f".*{_UNFINISHED}"):
        _remove(path)


def is_unfinished(name: str) -> bool:
    return name.startswith(".") and name.endswith(_UNFINISHED)


class Journal:
    """A journal is a JSONL file that grows with each step, and can be cut back to an earlier one."""

    def __init__(self, path: Path, check_lock: Callable[[], None] = lambda: None) -> None:
        """`check_lock` raises if this process may no longer write here."""
        self._path = path
        self._check_lock = check_lock

    def append(self, entries: Iterable[dict[str, Any]]) -> None:
        self._check_lock()
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(map(json_line, entries))
        sync(self._path)  # before any checkpoint that counts on these entries

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._path.exists():
            with self._path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    try:
                        if line.endswith(b"\n"):  # a kill may have torn the last line
                            yield json.loads(line)
                    except ValueError:
                        raise UserError(f"{self._path}, line {number} is damaged. Remove that line.") from None

    def cut(self, last_step: int) -> None:
        write_text(self._path, (json_line(entry) for entry in self if entry["step"] <= last_step))


def unfinished(path: Path) -> Path:
    """Return a temporary name for this path. The next start of the run removes whatever has such a name."""
    return path.with_name(f".{path.name}{_UNFINISHED}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
