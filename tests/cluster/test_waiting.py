"""What a search makes of Slurm's answers. The real Slurm is in tests/systems/test_slurm.py."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlx.cluster.slurm import waiting
from rlx.cluster.slurm.commands import NoAnswerError
from rlx.cluster.slurm.job import JobRecord


@pytest.fixture
def wait(monkeypatch):
    """Waits, on a clock that only sleeping moves, for a job that gives these answers. The last one is repeated."""
    slept = []
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))

    def run(*answers, finishes=False, **record):
        script = itertools.chain(answers, itertools.repeat(answers[-1]))

        def job_field(*_, **__):
            if isinstance(answer := next(script), Exception):
                raise answer
            return answer

        monkeypatch.setattr(waiting, "job_field", job_field)
        with JobRecord(Path("run")).locked():
            JobRecord(Path("run")).write(id="7", **record)
        return waiting.wait_for_job(Path("run"), lambda: finishes and len(slept) > len(answers))

    return run


def test_the_wait_outlasts_a_long_queue_a_requeue_a_silent_controller_and_a_late_file(wait):
    requeue = ["RUNNING None", "PREEMPTED None", NoAnswerError("down"), "PENDING BeginTime", "RUNNING None"]
    assert wait(*["PENDING Priority"] * 500, *requeue, "COMPLETED None", finishes=True) == ""


@pytest.mark.parametrize(
    ("end", "record", "cause"),
    [
        ("", {}, "Job 7 is no longer known to Slurm"),
        ("CANCELLED None", {}, "Job 7 ended as CANCELLED"),
        ("FAILED NonZeroExitCode", {"error": "No room."}, "No room."),
    ],
)
def test_the_wait_ends_with_a_job_that_leaves_its_run_unfinished(wait, end, record, cause):
    assert cause in wait("RUNNING None", end, **record)


def test_the_wait_ends_if_slurm_stays_silent(wait):
    with pytest.raises(NoAnswerError, match="not answered for 30 minutes"):
        wait(NoAnswerError("down"))
