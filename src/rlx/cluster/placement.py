"""Starts each training rank and each engine on the device that the layout gives it."""

from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from rlx.cluster.nodes import Node
from rlx.cluster.spanning import EnginePart, SpanningHandle
from rlx.config.layout import Device, Layout, plan_layout
from rlx.config.schema import Config
from rlx.errors import RankLostError, UserError
from rlx.process.concurrency import gather
from rlx.process.worker import Handle, InProcessHandle, StartWorker, WorkerDiedError

_MAX_PROCESSES_PER_CORE = 4

Factory = Callable[[], Any]


class Placement:
    """A placement maps a run's ranks and engines to the nodes of its cluster, and starts their processes there.

    A local run that has one device starts none where it can: its rank and its engine live in the driver's process.
    """

    def __init__(self, config: Config, nodes: list[Node], *, is_local: bool) -> None:
        self._config = config
        self._nodes = nodes
        self._is_local = is_local
        self.layout = layout = plan_layout(config, len(nodes[0].machine.gpus))
        _check_cores(layout, nodes)

        devices = {*layout.ranks, *layout.workers}
        has_one_device = len(devices) == 1 and len(layout.ranks) <= 1 and len(layout.workers) <= 1
        needs_process_group = bool(layout.ranks) and config.policy.needs_process_group
        self.in_driver = is_local and has_one_device and not needs_process_group

    @property
    def first_rank_address(self) -> str:
        return self._nodes[self.layout.ranks[0].node].machine.address

    def address_of(self, node_index: int) -> str:
        return self._nodes[node_index].machine.address

    def engine_in_driver(self, python: str | None) -> bool:
        """An engine that runs under an interpreter of its own always needs a process of its own."""
        return self.in_driver and not python

    async def start_rank(self, rank: int, factory: Factory) -> Handle:
        name, ranks = f"training rank {rank}", self.layout.ranks
        if self.in_driver:
            return InProcessHandle(name, factory())
        try:
            return await self._start_process(name, factory, [ranks[rank]], peers=ranks)
        except WorkerDiedError as death:
            raise RankLostError(str(death)) from None

    async def start_engine(self, index: int, factory: Callable[..., Any], python: str | None) -> Handle:
        """An engine that spans nodes is built on each of them, by `factory(part=)`."""
        name, layout = f"engine {index}", self.layout
        if self.engine_in_driver(python):
            return InProcessHandle(name, factory())
        start = partial(self._start_process, peers=layout.workers, python=python, plain_process=True)
        parts = layout.engine_parts(index)
        if len(parts) == 1:
            return await start(name, factory, parts[0])
        nodes = [self._nodes[devices[0].node] for devices in parts]
        await gather(*(node.ready() for node in nodes))  # one that replaces a lost node has another address
        addresses = tuple(node.machine.address for node in nodes)
        names = [name, *(f"{name} follower {node_rank}" for node_rank in range(1, len(parts)))]
        return await SpanningHandle.start(
            [
                start(names[node_rank], partial(factory, part=EnginePart(node_rank, addresses)), devices)
                for node_rank, devices in enumerate(parts)
            ]
        )

    async def start_rollout_worker(self, index: int, node_index: int, peers: int, factory: Factory) -> Handle:
        """`peers` counts the workers on its node. It sees all GPUs there, since a reward function may load a model."""
        node = self._nodes[node_index]
        return await node.start(
            f"rollout worker {index}",
            factory,
            stall_timeout=self._config.cluster.stall_timeout,
            gpus=range(len(node.machine.gpus)),
            defaults={"OMP_NUM_THREADS": str(max(1, node.machine.cores // peers))},
        )

    def node_starters(self, cleanup: AsyncExitStack) -> list[StartWorker]:
        """Return, for each node, a function that starts an object there, such as a host of sandboxes.

        The objects live until `cleanup` closes. The list is empty in a local run.
        """

        async def start(node: Node, name: str, factory: Factory) -> Handle:
            worker = await node.start(name, factory, stall_timeout=self._config.cluster.stall_timeout)
            cleanup.push_async_callback(worker.close)
            return worker

        return [] if self._is_local else [partial(start, node) for node in self._nodes]

    async def _start_process(
        self,
        name: str,
        factory: Factory,
        devices: list[Device],
        peers: list[Device],
        python: str | None = None,
        plain_process: bool = False,
    ) -> Handle:
        """`peers` are the devices of all processes of this kind, which compute at the same time as this one."""
        config, node_index = self._config, devices[0].node
        node = self._nodes[node_index]
        busy_at_once = [*self.layout.ranks, *self.layout.workers] if config.algorithm.staleness else peers
        threads = max(1, node.machine.cores // sum(device.node == node_index for device in busy_at_once))
        return await node.start(
            name,
            factory,
            stall_timeout=config.cluster.stall_timeout,
            gpus=[device.gpu for device in devices if device.gpu is not None],
            defaults={"OMP_NUM_THREADS": str(threads), **config.generation.variables},
            python=python,
            plain_process=plain_process,
        )


def _check_cores(layout: Layout, nodes: list[Node]) -> None:
    if layout.device != "cpu":
        return
    processes_by_node = Counter(device.node for device in [*layout.ranks, *layout.workers])
    for node, processes in processes_by_node.items():
        cores = nodes[node].machine.cores
        if processes > _MAX_PROCESSES_PER_CORE * cores:
            raise UserError(
                f"policy.workers and generation.replicas put {processes} processes on a node with {cores} cores and "
                f"no GPU, which takes at most {_MAX_PROCESSES_PER_CORE * cores}. Lower them, or add nodes."
            )
