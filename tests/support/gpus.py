"""Lets tests of several GPUs run on fewer, with the real NCCL.

NCCL refuses two ranks on one GPU of one host. So each process claims a host of its own, and NCCL joins them by sockets.
"""

import os
import secrets
from contextlib import asynccontextmanager
from dataclasses import replace

import torch

from rlx.cluster.local import LocalCluster
from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine
from rlx.process.link import Child

TWO_GPUS = ["cluster._target_=tests.support.gpus.SharedGpuCluster", "cluster.gpus_per_node=2"]


def visible_gpus():
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    return list(map(str, range(torch.cuda.device_count())))


def node_with(count, device):
    """This machine as a node with so many GPUs, of which several are the same one if it has too few."""
    gpus = visible_gpus() if device == "cuda" else []
    if len(gpus) >= count or not gpus:
        return LocalNode(Machine.here(LOOPBACK, gpus[:count]))
    return LocalNode(
        Machine.here(LOOPBACK, [gpus[index % len(gpus)] for index in range(count)]), _spawn_as_another_host
    )


async def _spawn_as_another_host(launch):
    return await Child.spawn(replace(launch, variables={**launch.variables, "NCCL_HOSTID": secrets.token_hex(8)}))


class SharedGpuCluster(LocalCluster):
    @asynccontextmanager
    async def allocate(self, folder):
        yield [node_with(self._config.gpus_per_node, "cuda")]
