"""Slurm's own commands."""

import subprocess

from rlx.errors import RunError, UserError

_SECONDS = 120


def slurm(*command: str) -> str:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=_SECONDS, check=False
        )
    except FileNotFoundError:
        raise UserError(
            f"There is no {command[0]} here. Work on a login node of the cluster; dry_run=true needs none."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"Slurm did not answer {command[0]} in {_SECONDS} s. Try again when it does.") from None
    if result.returncode:
        raise RunError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout.strip()


def job_field(job: str, code: str) -> str:
    """By one of squeue's codes. Empty for a job that Slurm has forgotten."""
    try:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--format={code}")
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


def in_container(image: str | None, mounts: list[str], variables: list[str]) -> list[str]:
    """The options of srun for Pyxis. An image's own variables win over the job's, unless they are listed."""
    if not image:
        return []
    options = {"image": image, "mounts": ",".join(mounts), "env": ",".join(variables)}
    return [f"--container-{name}={value}" for name, value in options.items() if value]
