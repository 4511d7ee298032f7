"""Reserves a run's nodes in a Ray cluster, as one placement group."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup

from rlx.cluster.nodes import Node
from rlx.cluster.ray.connection import answering, connected
from rlx.cluster.ray.node import RayNode
from rlx.config.clusters import ClusterConfig
from rlx.errors import RankLostError, UserError
from rlx.process.calls import call
from rlx.process.concurrency import gather

_PLACEMENT_SECONDS = 30
_RELEASE_SECONDS = 5


class RayCluster:
    """This cluster takes its nodes from Ray."""

    is_local = False

    def __init__(self, config: ClusterConfig, *, nodes_are_joining: bool = False) -> None:
        """If `nodes_are_joining`, as at the start of a Slurm job, missing nodes are waited for and not refused."""
        self._config = config
        self._nodes_are_joining = nodes_are_joining

    @contextlib.asynccontextmanager
    async def allocate(self, folder: Path) -> AsyncIterator[list[Node]]:
        config = self._config
        async with connected(config.address), contextlib.AsyncExitStack() as stack:
            async with answering("Ray and its nodes"):
                while self._nodes_are_joining and len(await call(_living_nodes)) < config.nodes:
                    await asyncio.sleep(0.5)
                gpus = _gpus_per_node(config.nodes, config.gpus_per_node, await call(_living_nodes))
                bundle = {"CPU": 1} | ({"GPU": gpus} if gpus else {})
                group = await call(ray.util.placement_group, [bundle] * config.nodes, "STRICT_SPREAD")
                stack.push_async_callback(_release, group)
                await call(_wait_until_placed, group)
                nodes = [RayNode(group, index, folder, config.stall_timeout) for index in range(config.nodes)]
                for node in nodes:
                    stack.push_async_callback(node.close)
                await gather(*(node.connect() for node in nodes))
            try:
                yield list(nodes)
            except RankLostError as error:  # the run would start again, and could then only say that nodes are missing
                await gather(*(node.check_after(error) for node in nodes))
                raise


def _living_nodes() -> list[dict[str, float]]:
    """Return the resources of each."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _wait_until_placed(group: PlacementGroup) -> None:
    deadline = time.monotonic() + _PLACEMENT_SECONDS
    while not group.wait(1):
        # Ray tells nothing of why a group is pending. Give the last job's processes a moment to leave.
        if ray.util.placement_group_table(group)["stats"]["scheduling_attempt"] > 4 or time.monotonic() > deadline:
            bundle = group.bundle_specs[0]
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise UserError(
                f"The Ray cluster is busy: cluster.nodes={group.bundle_count} needs {bundle} on each of as many "
                f"nodes, and {free} is free in all. Stop the other work, or ask for less."
            )


async def _release(group: PlacementGroup) -> None:
    with contextlib.suppress(TimeoutError, ray.exceptions.RayError):  # it goes with the driver's connection in any case
        async with asyncio.timeout(_RELEASE_SECONDS):
            await call(ray.util.remove_placement_group, group)


def _gpus_per_node(nodes: int, gpus: int | None, resources: list[dict[str, float]]) -> int:
    present = sorted((int(node.get("GPU", 0)) for node in resources if node.get("CPU", 0) >= 1), reverse=True)
    if len(present) < nodes:
        fits = False
    elif gpus is None:  # either all the nodes that would be taken have GPUs, or none has
        fits = present[nodes - 1] > 0 or present[0] == 0
    else:
        fits = present[nodes - 1] >= gpus
    if not fits:
        raise UserError(
            f"cluster.nodes={nodes} and cluster.gpus_per_node={gpus} do not fit the Ray cluster, whose {len(present)} "
            f"nodes have {present} GPUs. Ask for less, or add nodes."
        )
    return present[nodes - 1] if gpus is None else gpus
