"""This module runs Slurm's commands."""

import os
import subprocess

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from rlx.errors import RunError, UserError

WRITABLE = "--container-writable"  # enroot's default is a read-only image, in which not even /tmp can be written

_SECONDS = 120
_RETRY_SECONDS = 5
# Each command takes options from variables of its own. A filter such as SQUEUE_PARTITION would hide rlx's job.
_OPTION_VARIABLES = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")


class NoAnswerError(RunError):
    """Slurm has given no answer, which says nothing of the job that it was asked about."""


class _BusyController(NoAnswerError):
    """Slurm's controller did not answer, and may if it is asked again."""


def slurm(*command: str, text: str = "", tries: int = 6) -> str:
    """Run a command that may be repeated, and return its output. A busy controller often lets one time out."""
    retrying = Retrying(
        retry=retry_if_exception_type(_BusyController),
        stop=stop_after_attempt(tries),
        wait=wait_fixed(_RETRY_SECONDS),
        reraise=True,
    )
    return retrying(_run, command, text)


def _run(command: tuple[str, ...], text: str) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_OPTION_VARIABLES)}
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, input=text, env=variables, timeout=_SECONDS, check=False
        )
    except FileNotFoundError:
        raise UserError(f"There is no {command[0]} here. Work on a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"Slurm did not answer {command[0]} in {_SECONDS} s. Try again when it does.") from None
    if not result.returncode:
        return result.stdout.strip()
    is_busy = "timed out" in result.stderr or "Unable to contact" in result.stderr
    error = _BusyController if is_busy else RunError
    raise error(f"`{' '.join(command)}` failed: {result.stderr.strip()}")


def job_field(job: str, code: str, tries: int = 6) -> str:
    """Return a job's field by its format code in squeue. It is empty for a job that Slurm has forgotten."""
    try:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={code}", tries=tries)
    except RunError as error:
        if "Invalid job id" not in str(error):
            raise
        return ""


def is_active(state: str) -> bool:
    ended = (
        "COMPLETED",
        "FAILED",
        "CANCELLED",
        "TIMEOUT",
        "NODE_FAIL",
        "PREEMPTED",
        "OUT_OF_MEMORY",
        "BOOT_FAIL",
        "DEADLINE",
    )
    return state not in ("", *ended)


def in_container(image: str | None, mounts: list[str], variables: list[str], *, writable: bool = False) -> list[str]:
    """Return the options of srun for Pyxis. An image's own variables win over the job's, unless they are listed."""
    if not image:
        return []
    options = {"image": image, "mounts": ",".join(mounts), "env": ",".join(variables)}
    named = [f"--container-{name}={value}" for name, value in options.items() if value]
    return [*named, WRITABLE] if writable else named
