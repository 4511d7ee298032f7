"""This module reads sbatch's variables, and makes the checks of a Slurm job that need no Slurm."""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlx.config.clusters import ClusterConfig, slurm_seconds
from rlx.config.credentials import is_placeholder
from rlx.config.secrets import SECRET_NAME, Secrets
from rlx.errors import suggest

log = logging.getLogger(__name__)

# The variables from which sbatch takes defaults, for keys of cluster and for entries of cluster.sbatch.
_KEY_VARIABLES = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_TIMELIMIT": "time",
    "SBATCH_GPUS_PER_NODE": "gpus_per_node",
}
_OPTION_VARIABLES = {
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_NETWORK": "network",
    "SBATCH_WCKEY": "wckey",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
}
MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
_OPTIONS_THAT_RLX_SETS = {
    **{name: f"cluster.{name}" for name in ("nodes", "time", "account", "partition", "qos")},
    **dict.fromkeys(("gpus-per-node", "gpus", "gpus-per-task"), "cluster.gpus_per_node"),
    **dict.fromkeys(("cpus-per-task", "ntasks", "ntasks-per-node"), "cluster.cpus_per_node"),
    **dict.fromkeys(("output", "error", "chdir"), "run.dir"),
    "job-name": "run.name",
    "dependency": "cluster.after",
    "no-requeue": "cluster.max_requeues",
    "array": "-m",
}


def apply_sbatch_variables(values: dict[str, Any]) -> None:
    """Fill what is still unset from sbatch's own variables, which a submission then keeps from sbatch itself."""
    if not isinstance(options := values["sbatch"], dict):  # the check of its type reports that
        return
    taken = {name.replace("_", "-") for name in options}
    if taken & MEMORY_OPTIONS:
        taken |= MEMORY_OPTIONS
    for name, value in sorted(os.environ.items()):
        if not (name.startswith("SBATCH_") and value):
            continue
        if (key := _KEY_VARIABLES.get(name)) and values[key] is None:
            values[key] = value
            if key == "gpus_per_node" and ":" in value:  # TYPE:COUNT
                values[key] = value.rpartition(":")[2]
                options.setdefault("gres", f"gpu:{value}")
        elif (option := _OPTION_VARIABLES.get(name)) and option not in taken:
            options[option] = value
        elif not (key or option):
            log.warning("%s is exported, but does not apply to rlx's jobs. Options go into cluster.sbatch.", name)


def slurm_problems(cluster: ClusterConfig) -> Iterator[str]:
    yield from _time(cluster)
    if cluster.address:
        yield "cluster.address is for cluster=ray. A Slurm job starts a Ray of its own, so set it to null."
    if cluster.mounts and not cluster.image:
        yield "cluster.mounts needs a container. Set cluster.image, or remove the mounts."
    for option in cluster.sbatch:
        if key := _OPTIONS_THAT_RLX_SETS.get(option.replace("_", "-")):
            yield f"cluster.sbatch.{option} is rlx's to set. Use {key}."
        elif option in ("wait", "export", "requeue", "test-only"):
            yield f"cluster.sbatch.{option} would keep the job from working as rlx needs. Remove it."
        elif option == "gres" and "gpu" in str(cluster.sbatch[option]) and not cluster.gpus_per_node:
            yield "cluster.sbatch.gres asks for GPUs that rlx would not use. Set cluster.gpus_per_node too."
        elif not re.fullmatch(r"[a-z][\w-]+", option):
            yield f"cluster.sbatch.{option} is no option of sbatch. Write its long name, without the dashes before it."
    yield from _written_secrets(cluster)
    ports = [service.port for service in cluster.service_configs.values() if service.where != "own"]
    if len(set(ports)) < len(ports):
        yield "cluster.services has two on one port of the first node. Give each its own."
    for name, service in cluster.service_configs.items():
        if not re.fullmatch(r"\w+", name, re.ASCII):
            yield f"cluster.services.{name}: a service's name has only letters, digits and _."
        if service.mounts and not service.image:
            yield f"cluster.services.{name}.mounts needs a container. Set its image, or remove the mounts."


def _written_secrets(cluster: ClusterConfig) -> Iterator[str]:
    """Refuse secrets in the script.

    The job inherits the variables of its submission, so no line has to spell one out.
    """
    secrets = Secrets.active()
    safe = replace(secrets, interpolated={}).concealed({"cluster": cluster})["cluster"]
    for index, line in enumerate(safe.setup):
        if {"cluster.setup", f"cluster.setup.{index}"} & secrets.interpolated.keys():
            continue
        assignments = re.finditer(rf"\b({SECRET_NAME})=['\"]?([^$'\"\s]{{8,}})", line)
        written_out = next((match for match in assignments if not is_placeholder(match[2])), None)
        if match := written_out or re.search(rf"'\$\{{oc\.env:({SECRET_NAME})\}}", cluster.setup[index]):
            yield f"cluster.setup would write {match[1]} into the job script. Export it where you submit instead."
    for name, service in safe.service_configs.items():
        for variable, value in service.variables.items():
            key = f"cluster.services.{name}.variables.{variable}"
            if (
                re.fullmatch(SECRET_NAME, variable)
                and "${oc.env:" not in str(value)
                and not is_placeholder(str(value))
                and key not in secrets.interpolated
            ):
                yield f"{key} would be saved. Export it where you submit."


def _time(cluster: ClusterConfig) -> Iterator[str]:
    if not cluster.partitions or not cluster.partition:
        return
    for partition in cluster.partition.split(","):
        written = str(cluster.partitions.get(partition))
        if partition not in cluster.partitions:
            yield f"cluster.partition={partition} is not one of the site's. {suggest(partition, cluster.partitions)}"
        elif written.lower() in ("unlimited", "infinite"):
            continue
        elif not (limit := slurm_seconds(written)):
            yield f"cluster.partitions.{partition}={written} is not a time limit. Write HH:MM:SS or DAYS-HH:MM:SS."
        elif (cluster.seconds or 0) > limit:
            yield (
                f"cluster.time={cluster.time} is above the {written} of the partition {partition}. Lower it: the job "
                "saves and requeues until the run is done."
            )
