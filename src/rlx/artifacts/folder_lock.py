"""One process at a time may write to a run's folder."""

import errno
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import filelock

from rlx.artifacts.checkpoints import read_versioned
from rlx.errors import RunError, UserError
from rlx.process import forks

log = logging.getLogger(__name__)

_WITHOUT_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class FolderLostError(RunError):
    """The run's folder has gone from under it."""


def lock_file(file: IO[str], *, wait: bool) -> bool:
    """Lock the file until it is closed. Without `wait`, this raises BlockingIOError if another process holds the lock.

    Returns False where the file system has no locks, as Lustre without its `flock` option.
    """
    try:
        is_acquired = filelock.lock_descriptor(file.fileno(), blocking=wait)
    except OSError as error:
        if error.errno not in _WITHOUT_LOCKS:
            raise
        return False
    if not is_acquired:
        raise BlockingIOError
    return True


class FolderLock:
    """This is the lock on a run's folder: its file .lock, which also names the process that holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None  # of the lock's file, while this process holds it

    def is_taken(self) -> bool:
        try:
            with (self.path / ".lock").open() as file:
                # filelock has only exclusive locks. On NFS those need write access, and two readers would collide.
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_WITHOUT_LOCKS):
                raise
        return False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lock inside the block. The system frees it when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a+")
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written: {error.strerror}. Name another folder.") from None
        with file, forks.not_inherited(file.fileno()):
            try:
                is_locked = lock_file(file, wait=False)
            except BlockingIOError:
                file.seek(0)
                raise UserError(
                    f"{self.path} is in use by another process ({file.read()}). Stop that, or name another run.dir."
                ) from None
            except OSError as error:
                raise UserError(f"run.dir={self.path} cannot be locked: {error.strerror}. Name another.") from None
            if not is_locked:
                self._rely_on_slurm()
            file.truncate(0)
            print(f"pid {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            self._descriptor = file.fileno()
            try:
                yield
            finally:
                self._descriptor = None

    def check_lock(self) -> None:
        """Raise if the folder that this process locked no longer has its name, which another run may then take."""
        if self._descriptor is None:
            return
        try:
            if os.path.samestat(os.fstat(self._descriptor), (self.path / ".lock").stat()):
                return
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
        raise FolderLostError(
            f"{self.path} was removed, renamed or replaced while the run was using it, so the run stops. If it has "
            "only moved, resume from its last checkpoint by naming its new path in run.dir."
        )

    def _rely_on_slurm(self) -> None:
        """Raises unless this is the run's latest Slurm job. No other is submitted while that one is active."""
        record, job = self.path / "slurm/job.json", os.environ.get("SLURM_JOB_ID")
        if not (job and record.exists() and read_versioned(record).get("id") == job):
            raise UserError(
                f"run.dir={self.path} is on a file system without flock, where only the run's latest Slurm job may "
                "write. Submit it with cluster=slurm, or name a folder on another file system."
            )
        log.warning("The file system of %s has no flock, so only the id of job %s guards the run.", self.path, job)
