"""`cluster=local` runs on the devices of this machine."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import torch

from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine, Node
from rlx.config.clusters import ClusterConfig
from rlx.errors import UserError


class LocalCluster:
    """This is the cluster of one node, on which ranks and engines are children of the driver."""

    is_local = True

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config

    @asynccontextmanager
    async def allocate(self, folder: Path) -> AsyncIterator[list[Node]]:
        yield [LocalNode(Machine.here(LOOPBACK, self._gpus()))]

    def _gpus(self) -> list[str]:
        present, wanted = torch.cuda.device_count(), self._config.gpus_per_node
        if wanted and wanted > present:
            raise UserError(
                f"cluster.gpus_per_node={wanted}, but torch finds {present} GPUs. Lower it; 0 uses the CPU."
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(gpu) for gpu in range(present)]
        return gpus[: present if wanted is None else wanted]
