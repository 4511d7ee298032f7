"""What a run was started from, beside its config."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from rlx.artifacts import files

FROZEN_STATE = ".rlx-git.json"  # in a frozen copy of the working directory: the state of the original at that time


def provenance(command: str) -> dict[str, Any]:
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": command,
        **git_state(),
        "python": platform.python_version(),
        "packages": _installed_packages(),
    }


@functools.cache
def _installed_packages() -> dict[str, str]:
    """Reading them takes a third of a second, and a process keeps the versions that it has imported."""
    metadata = (package.metadata for package in importlib.metadata.distributions())
    return dict(sorted((str(fields["Name"]), fields["Version"]) for fields in metadata))


def git_state() -> dict[str, Any]:
    if Path(FROZEN_STATE).exists():
        return files.read_json(Path(FROZEN_STATE))
    commit = _git("rev-parse", "HEAD")
    return {"git_commit": commit, "git_dirty": commit and bool(_git("status", "--porcelain", "--untracked-files=no"))}


def git_files(folder: Path) -> set[Path] | None:
    """Return the files below a folder that git tracks or would add, and their folders.

    It is None where git tracks nothing.
    """
    listing = _git("-C", str(folder), "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = [Path(name) for name in (listing or "").split("\0") if name]
    return {folder / path for name in names for path in (name, *name.parents)} or None


def is_tracked(folder: Path) -> bool:
    """Return whether any file below it has been added to git."""
    return bool(_git("-C", str(folder), "ls-files", "--cached"))


def _git(*arguments: str) -> str | None:
    """Return None where the working directory is no repository."""
    if not shutil.which("git"):
        return None
    result = subprocess.run(["git", *arguments], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    return os.fsdecode(result.stdout).rstrip("\n") if result.returncode == 0 else None
