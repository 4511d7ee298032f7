"""SHA-256 checksums of files, as `sha256sum` prints them."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rlx.process import progress

_BLOCK_BYTES = 2**20

# From a folder and the names of files in it to their checksums. It raises OSError if one cannot be read.
ChecksumsOf = Callable[[Path, Iterable[str]], Awaitable[dict[str, str]]]


async def in_thread(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return await asyncio.to_thread(of_files, folder, names)


def of_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Reads the files side by side, since a large model has many."""
    names = sorted(names)
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(of_file, (folder / name for name in names)), strict=True))


def of_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            progress.tick()  # a rank that reads a large shard from a slow disk has not stalled
    return digest.hexdigest()


def of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def files_in(folder: Path) -> list[str]:
    """Return the paths of all files below the folder, relative to it. A link counts as a file."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in paths)
