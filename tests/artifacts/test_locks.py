"""A run folder on a file system without flock, as Lustre can be."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.job import JobRecord
from rlx.errors import UserError


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def _without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    with (record := JobRecord(Path("run"))).locked():
        record.write(id="77")


def test_the_runs_own_job_goes_on_and_says_so(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with RunFolder(Path("run")).lock():
        assert "only the id of job 77 guards the run" in caplog.text
    assert not RunFolder(Path("run")).is_in_use()


@pytest.mark.parametrize("job", ["", "76"])
def test_any_other_process_is_refused(job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", job)
    with pytest.raises(UserError, match="Submit it with cluster=slurm"), RunFolder(Path("run")).lock():
        pass
