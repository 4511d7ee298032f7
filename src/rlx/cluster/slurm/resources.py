"""A job asks for the same share of a node's cores and memory as it takes of the node's GPUs.

A site's default memory goes by the cores, and is far too little for a checkpoint, which passes through host memory.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlx.cluster.slurm.commands import slurm
from rlx.config.clusters import ClusterConfig
from rlx.config.slurm import MEMORY_OPTIONS


@dataclass(frozen=True)
class NodeKind:
    """This is the size of a kind of node, as sinfo lists it."""

    cores: int
    memory_mb: int
    gpus: int


def node_kinds(cluster: ClusterConfig, tries: int = 6) -> list[NodeKind]:
    """Return the kinds of node in the job's partition that have enough GPUs for it."""
    chosen = cluster.partition.split(",") if cluster.partition else []
    kinds = []
    for line in slurm("sinfo", "--noheader", "--all", "--exact", "--format=%P|%c|%m|%G", tries=tries).splitlines():
        partition, cores, memory, resources = line.split("|")
        is_default = partition.endswith("*")
        # Such as `gpu:8`, or `gpu:h100:4(S:0),gpu:h200:4(S:1)`.
        gpus = sum(map(int, re.findall(r"(?:^|,)gpu:(?:[^:,(]+:)?(\d+)(?=[(,]|$)", resources)))
        if (partition.rstrip("*") in chosen if chosen else is_default) and gpus >= (cluster.gpus_per_node or 1):
            kinds.append(NodeKind(int(cores), int(memory), gpus))
    return kinds


def resource_options(cluster: ClusterConfig, kinds: Sequence[NodeKind]) -> dict[str, Any]:
    """Return sbatch's options for cores and memory.

    Without `kinds`, the job gets 4 cores for each GPU and the site's default memory.
    """
    gpus = cluster.gpus_per_node or 0
    given = {name.replace("_", "-"): value for name, value in cluster.sbatch.items()}
    has_all_gpus = bool(kinds) and all(kind.gpus == gpus for kind in kinds)
    options: dict[str, Any] = {"cpus-per-task": max(2, 4 * gpus)}
    if given.get("exclusive", has_all_gpus) is True:
        options = {"exclusive": True, "mem": 0}  # all cores and all memory, less what the site keeps for the system
    elif has_all_gpus:
        options["mem"] = 0
    elif kinds:
        options["cpus-per-task"] = max(1, min(kind.cores * gpus // kind.gpus for kind in kinds))
        options["mem"] = f"{min(kind.memory_mb * gpus // kind.gpus for kind in kinds)}M"
    if cluster.cpus_per_node:
        options["cpus-per-task"] = cluster.cpus_per_node
    if given.keys() & MEMORY_OPTIONS:
        options.pop("mem", None)
    return options


def allocated_cores(cpus_per_node: str) -> int:
    """Return the cores that every node of a job has, from a text such as `128(x15),96` in SLURM_JOB_CPUS_PER_NODE."""
    return min(int(entry.partition("(")[0]) for entry in cpus_per_node.split(","))
