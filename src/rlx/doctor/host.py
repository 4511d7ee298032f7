"""The checks of what lies around the device: the sandbox, the limit on open files, and Slurm."""

import asyncio
import shutil

from rlx.cluster.slurm.commands import slurm
from rlx.config.envs import SandboxConfig
from rlx.doctor.finding import Finding
from rlx.errors import RunError
from rlx.process.limits import raise_open_file_limit
from rlx.sandbox.pool import Sandboxes

_ENOUGH_FILES = 16384  # two sockets for each of the 4,096 episodes of a large run, and as many to spare


def sandbox() -> Finding:
    if not shutil.which("bwrap"):
        return Finding("absent", "bubblewrap is not installed", "For env=tools and env=swe: `apt install bubblewrap`.")
    asyncio.run(Sandboxes(SandboxConfig()).check())
    images = "Apptainer is there for tasks' images" if shutil.which("apptainer") else "tasks' images need Apptainer"
    return Finding("ok", f"bubblewrap ran Python; {images}")


def open_files() -> Finding:
    limit = raise_open_file_limit()
    summary, details = f"a run may open {limit:,} files", {"limit": limit}
    if limit >= _ENOUGH_FILES:
        return Finding("ok", summary, details=details)
    remedy = (
        f"An agent's episode holds two sockets. For thousands at once, raise the hard limit to {_ENOUGH_FILES:,}: "
        "nofile in /etc/security/limits.conf, or `docker run --ulimit nofile`."
    )
    return Finding("warning", summary, remedy, details)


def scheduler() -> Finding:
    if not shutil.which("sbatch"):
        return Finding("absent", "there is no sbatch", "For cluster=slurm, submit from a login node of the cluster.")
    try:
        version = slurm("sbatch", "--version", tries=1)
        partitions = slurm("sinfo", "--noheader", "--format=%R", tries=1).split()
    except RunError as error:
        remedy = "Only cluster=slurm needs it. Check SLURM_CONF, and the controller with `scontrol ping`."
        return Finding("warning", str(error).partition("\n")[0], remedy)
    return Finding("ok", f"{version} answers, with the partitions {', '.join(partitions)}")
