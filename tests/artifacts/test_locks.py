"""The lock on a run's folder, also on a file system without flock, as Lustre can be."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.job import JobRecord
from rlx.errors import UserError


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    with (record := JobRecord(Path("run"))).locked():
        record.write(id="77")


def test_the_lock_is_a_plain_flock_in_both_directions_as_in_the_first_release():
    folder = RunFolder(Path("run"))
    with folder.lock(), Path("run/.lock").open("a") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert not folder.is_in_use()
    with Path("run/.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("pid 12 on elsewhere", end="", file=file, flush=True)
        assert folder.is_in_use()
        with pytest.raises(UserError, match=r"in use by another process \(pid 12 on elsewhere\)"), folder.lock():
            pass


def test_the_runs_own_job_goes_on_and_says_so(without_flock, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with RunFolder(Path("run")).lock():
        assert "only the id of job 77 guards the run" in caplog.text
    assert not RunFolder(Path("run")).is_in_use()


@pytest.mark.parametrize("job", ["", "76"])
def test_any_other_process_is_refused(without_flock, job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", job)
    with pytest.raises(UserError, match="Submit it with cluster=slurm"), RunFolder(Path("run")).lock():
        pass
