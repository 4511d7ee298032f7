"""This module defines the `cluster` group. Its options share one schema, so that they swap under any recipe."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from rlx.config.fields import MISSING, Component, Section, key

SLURM_KEYS = (
    *("site", "account", "partition", "partitions", "qos", "cpus_per_node", "image", "mounts", "python", "setup"),
    *("sbatch", "max_requeues", "after", "services"),
)


def slurm_seconds(text: str | None) -> int | None:
    """Return a time limit in seconds, or None if the text is not a time in one of Slurm's forms."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text or "")):
        return None
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


@dataclass
class ServiceConfig(Section):
    """This is an entry of `cluster.services`: a server that runs beside a Slurm job."""

    command: str = key(MISSING, "a shell command that serves until it is stopped", min_length=1)
    port: int = key(MISSING, "the port that the service listens on", ge=1, le=65535)
    health: str | None = key(None, "a path that answers a GET when it is healthy; null only connects")
    where: str = key(
        "first", "the first node, each node, or a further node of its own", choices=("first", "each", "own")
    )
    image: str | None = key(None, "a container image for Pyxis; null runs it on the node itself")
    mounts: list[str] = key([], "mounts for that image, as SOURCE:TARGET")
    variables: dict[str, Any] = key({}, "the service's environment variables")
    start_timeout: float = key(600.0, "seconds for the service to become healthy", gt=0)


@dataclass
class ClusterConfig(Component):
    """This is `cluster=local`, which runs on one machine. It has the keys of all the options."""

    _target_: str = "rlx.cluster.local.LocalCluster"

    nodes: int = key(1, "the number of machines", ge=1)
    gpus_per_node: int | None = key(None, "GPUs to use on each node; null is all, and 0 uses the CPU", ge=0)
    gpu_memory_gb: float | None = key(None, "memory of each GPU, such as 80; a run that cannot fit is refused", gt=0)
    address: str | None = key(None, "HOST:PORT of a Ray to join, or auto for this machine's; null starts one")
    colocate: bool | None = key(
        None, "engines share the policy's devices; null is yes, unless sampling runs ahead or deltas are sent"
    )
    weight_sync: str = key(
        "auto", "how weights reach the engines", choices=("auto", "shared", "collective", "files", "delta")
    )
    sync_bucket_mb: float | None = key(
        None, "size of the weight sync's buckets; a larger tensor goes alone; null suits the GPUs' memory", gt=0
    )
    max_restarts: int = key(3, "restarts of dead engines, and as many of the run for a dead training rank", ge=0)
    stall_timeout: float = key(1800.0, "seconds without progress after which a process counts as dead", ge=5)
    time: str | None = key(None, "save and stop before this much time has passed, as Slurm writes it: 04:00:00")

    site: str | None = key(None, "Slurm: the profile sites/NAME.yaml that fills these keys; null is sites/default.yaml")
    account: str | None = key(None, "Slurm: the account")
    partition: str | None = key(None, "Slurm: the partition")
    partitions: dict[str, Any] = key({}, "Slurm: the site's partitions, each with its time limit")
    qos: str | None = key(None, "Slurm: the quality of service")
    cpus_per_node: int | None = key(
        None, "Slurm: cores on each node; null is in proportion to the job's GPUs, or 2 without GPUs", ge=1
    )
    image: str | None = key(None, "Slurm: a container image for Pyxis; null runs on the nodes themselves")
    mounts: list[str] = key([], "Slurm: that image's mounts as SOURCE:TARGET, besides the working and run folders")
    python: str = key("python", "Slurm: the interpreter inside that image")
    setup: list[str] = key([], "Slurm: shell lines at the start of the job, such as module loads")
    sbatch: dict[str, Any] = key({}, "Slurm: further options of sbatch, without their dashes; true is a bare flag")
    max_requeues: int = key(50, "Slurm: times that a job goes back to the queue, at its limit or if preempted", ge=0)
    after: str | None = key(None, "Slurm: a job id or a run folder that must succeed first")
    services: dict[str, Any] = key({}, "Slurm: by name, servers that run beside the job; see docs/slurm.md")

    submit: ClassVar[str | None] = None  # the function that hands a run to a scheduler, instead of running it here

    @property
    def seconds(self) -> int | None:
        return slurm_seconds(self.time)

    @property
    def service_configs(self) -> dict[str, ServiceConfig]:
        return {name: ServiceConfig(**values) for name, values in self.services.items() if values is not None}


@dataclass
class RayConfig(ClusterConfig):
    """This is `cluster=ray`, which starts a Ray cluster or joins one."""

    _target_: str = "rlx.cluster.ray.RayCluster"


@dataclass
class SlurmConfig(ClusterConfig):
    """This is `cluster=slurm`, which submits the run as a job."""

    _target_: str = "rlx.cluster.slurm.allocation.allocation"

    submit = "rlx.cluster.slurm.submit.submit"
