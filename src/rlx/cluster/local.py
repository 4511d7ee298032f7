"""`cluster=local`: the devices of this machine."""

import os
from pathlib import Path

import torch

from rlx.cluster.base import Cluster
from rlx.cluster.nodes import LOOPBACK, Machine, Node
from rlx.errors import UserError
from rlx.process.link import Child


class LocalCluster(Cluster):
    embeds = True

    async def allocate(self, folder: Path) -> list[Node]:
        present, wanted = torch.cuda.device_count(), self.settings.gpus_per_node
        if wanted and wanted > present:
            raise UserError(
                f"cluster.gpus_per_node={wanted}, but torch finds {present} GPUs. Lower it; 0 uses the CPU."
            )
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(present)))
        return [Node(Machine.here(LOOPBACK, gpus[: present if wanted is None else wanted]), Child.spawn)]
