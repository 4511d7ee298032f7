"""Helpers for a worker whose libraries, such as Ray, start processes of their own."""

import functools
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlx.process import forks

NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}

_removers: list[subprocess.Popen[bytes]] = []  # each waits until its pipe closes, so none may be collected


@functools.cache
def end_with_this_process() -> subprocess.Popen[bytes]:
    """Has this process's group killed when it ends, even by SIGKILL. A shell waits on a pipe that only it holds."""
    return subprocess.Popen(["sh", "-c", "read _; kill -s KILL -- -$PPID"], stdin=subprocess.PIPE)


def short_tmp() -> str:
    """Return a temporary folder with a short path.

    Ray's sockets lie 80 characters deep, and the limit for one is 107.
    """
    folder = tempfile.gettempdir()
    return folder if len(folder) < 12 else "/tmp"


def ray_cpus() -> int:
    """Return the CPUs to declare to a Ray of rlx's own. It starts so many processes at once, and keeps as many idle."""
    return min(os.cpu_count() or 1, 8)


def ray_scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rlx-", dir=short_tmp(), ignore_cleanup_errors=True)


def scratch_of_this_process() -> Path:
    """Return a folder for Ray that is removed when this process ends, even if its whole group is killed."""
    folder = tempfile.mkdtemp(prefix="rlx-", dir=short_tmp())
    # The second attempt is for files that the dying processes wrote during the first.
    script = 'read _; rm -rf -- "$0" 2>/dev/null; sleep 1; rm -rf -- "$0"'
    _removers.append(subprocess.Popen(["sh", "-c", script, folder], stdin=subprocess.PIPE, start_new_session=True))
    return Path(folder)


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[Path]:
    """Remove the folder when the block ends, or when this process does, even if its whole group is killed."""
    script = 'read _; rm -rf -- "$0"'
    remover = subprocess.Popen(["sh", "-c", script, folder], stdin=subprocess.PIPE, start_new_session=True)
    assert remover.stdin is not None
    try:
        with forks.not_inherited(remover.stdin.fileno()):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # a scheduler's signal may have ended the remover
        remover.kill()
        remover.communicate()


def quiet_ray(home: Path) -> dict[str, str]:
    """Return the variables of a Ray that contacts nobody. What it starts for rlx goes back to RLX_HOME."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes the clouds' metadata servers
    return {**NO_REPORTS, "HOME": str(home), "RLX_HOME": str(Path.home())}


def private_ray(home: Path) -> dict[str, str]:
    """Return the variables of a Ray that contacts nobody and serves this run alone, on loopback."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return {**quiet_ray(home), **token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
