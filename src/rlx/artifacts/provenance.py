"""What a run was started from, beside its config."""

import importlib.metadata
import platform
import shutil
import subprocess
import time
from typing import Any


def provenance(command: str) -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": command,
        "git_commit": commit,
        "git_dirty": commit and bool(_git("status", "--porcelain", "--untracked-files=no")),
        "python": platform.python_version(),
        "packages": dict(
            sorted((str(package.name), package.version) for package in importlib.metadata.distributions())
        ),
    }


def _git(*arguments: str) -> str | None:
    """None where the working directory is no repository."""
    if not shutil.which("git"):
        return None
    result = subprocess.run(["git", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    return result.stdout.strip() if result.returncode == 0 else None
