"""`cluster=ray`: nodes of a Ray cluster, which rlx starts on this machine or joins by its address.

Ray places and carries; ranks and engines are the same plain processes as under `cluster=local`. The Ray client lives
in a process of its own, so that its signal handlers, its threads and its endless retries stay out of the driver.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from rlx.cluster.nodes import Machine, Node
from rlx.cluster.ray_gateway import Gateway, NodeLostError
from rlx.config.clusters import ClusterConfig
from rlx.errors import RunError, UserError
from rlx.process.concurrency import cancel
from rlx.process.link import Launch
from rlx.process.subprocesses import NO_REPORTS, private_ray, ray_scratch
from rlx.process.worker import Worker, WorkerDiedError

_START_SECONDS = 300
_STOP_SECONDS = 20


class RayCluster:
    """This cluster takes its nodes from Ray, as a placement group."""

    is_local = False

    def __init__(self, config: ClusterConfig, *, nodes_are_joining: bool = False) -> None:
        """If `nodes_are_joining`, as at the start of a Slurm job, missing nodes are waited for and not refused."""
        self._config = config
        self._nodes_are_joining = nodes_are_joining

    @contextlib.asynccontextmanager
    async def allocate(self, folder: Path) -> AsyncIterator[list[Node]]:
        with ray_scratch() as scratch:
            joins = bool(self._config.address)
            variables = {**NO_REPORTS, "RAY_AUTH_MODE": "token"} if joins else private_ray(Path(scratch))
            gateway = await Worker.start(Launch("Ray client", variables=variables), Gateway)
            try:
                machines = await self._reserve(gateway, scratch, folder)
                yield [Node(machine, partial(_link, gateway, index, machine)) for index, machine in enumerate(machines)]
            finally:
                with contextlib.suppress(RunError, TimeoutError):  # Ray's processes end with the client's in any case
                    await asyncio.wait_for(gateway.call("disconnect"), _STOP_SECONDS)
                await gateway.close()

    async def _reserve(self, gateway: Worker, scratch: str, folder: Path) -> list[Machine]:
        config = self._config
        try:
            async with asyncio.timeout(_START_SECONDS):
                await gateway.call("connect", config.address, scratch)
                if self._nodes_are_joining:
                    await gateway.call("await_nodes", config.nodes)
                return await gateway.call("reserve", config.nodes, config.gpus_per_node, folder)
        except TimeoutError:
            raise UserError(
                f"Ray and its nodes did not answer in {_START_SECONDS} s. Check cluster.address, and their load."
            ) from None


async def _link(gateway: Worker, node: int, machine: Machine, launch: Launch) -> "_Relay":
    token = secrets.token_hex(8)
    where = await gateway.call("spawn", node, token, launch)
    return _Relay(gateway, node, token, f"{where} on {machine.address}")


class _Relay:
    """A relay carries the messages of a process on one of the nodes, through the Ray client."""

    def __init__(self, gateway: Worker, node: int, token: str, where: str) -> None:
        self._gateway, self._node, self._token, self.where = gateway, node, token, where
        self._numbers = itertools.count()
        self._sending: set[asyncio.Task[Any]] = set()
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def send(self, frame: bytes) -> None:
        self._sending.add(task := asyncio.create_task(self._call("send", next(self._numbers), frame)))
        task.add_done_callback(self._sending.discard)

    async def receive(self) -> bytes:
        receiving = asyncio.create_task(self._call("receive"))
        await asyncio.wait([receiving, self._lost], return_when=asyncio.FIRST_COMPLETED)  # the worker's watchdog kills
        [frame] = await cancel([receiving])
        return frame if isinstance(frame, bytes) and not self._lost.done() else b""

    async def kill(self) -> None:
        await self._call("kill")

    async def ending(self) -> str:
        await cancel(self._sending)
        if not self._lost.done():
            return await self._call("ending") or "was lost with its node"
        await self.kill()  # the node may only have been out of reach for a moment
        await self._call("ending")
        return f"was lost with its node: {self._lost.result()}"

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            return await self._gateway.call("relay", self._node, method, self._token, *args)
        except (NodeLostError, WorkerDiedError) as error:
            if not self._lost.done():
                self._lost.set_result(str(error).rstrip("."))
            return None
