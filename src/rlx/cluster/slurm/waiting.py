"""This module waits for a run's job, through its requeues."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.commands import NoAnswerError, is_active, job_field
from rlx.cluster.slurm.job import JobRecord
from rlx.errors import RunError, first_line

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30.0  # seconds between two questions to Slurm
_SILENCE_SECONDS = 1800.0  # a controller may be down for so long
# A job that Slurm requeues shows an end state for a moment, and NFS may show the job's last files a minute late.
_GRACE_SECONDS = 60.0


def wait_for_job(run: Path, has_finished: Callable[[], bool]) -> str:
    """Wait until the run has finished or its job has ended. Return the cause if the run is left unfinished.

    The wait lasts as long as Slurm lists the job as queued or running, which the job's own limits bound.
    """
    record = JobRecord(run)
    started = last_answer = last_active = time.monotonic()
    shown = ""
    while not has_finished():
        job = record.read()["id"]
        try:
            state, _, reason = job_field(job, "%T %r", tries=1).partition(" ")
        except RunError as error:
            if time.monotonic() - last_answer > _SILENCE_SECONDS:
                raise NoAnswerError(
                    f"Slurm has not answered for {_SILENCE_SECONDS / 60:.0f} minutes: {first_line(error)}\n"
                    "Repeat the command with the same run.dir when it does."
                ) from None
            log.warning("Slurm does not answer, so rlx will ask again: %s", first_line(error))
        else:
            last_answer = time.monotonic()
            if is_active(state) or RunFolder(run).is_in_use():
                last_active = last_answer
            elif error_of_job := record.read().get("error"):
                return str(error_of_job)
            elif last_answer - last_active > _GRACE_SECONDS:
                end = f"ended as {state}" if state else "is no longer known to Slurm"
                return f"Job {job} {end}, and left the run unfinished. See {record.folder / job}.log."
            status = f"Job {job} is {state.lower()}{'' if reason == 'None' else f' ({reason})'}."
            if state and status != shown:
                log.info(shown := status)
        time.sleep(min(max((time.monotonic() - started) / 20, 1.0), _LONGEST_PAUSE))
    return ""
