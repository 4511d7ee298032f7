"""`cluster=ray`: nodes of a Ray cluster, which rlx starts on this machine or joins by its address.

Ray places and carries; ranks and engines are the same plain processes as under `cluster=local`. The Ray client lives
in a process of its own, so that its signal handlers, its threads and its endless retries stay out of the driver.
"""

import asyncio
import contextlib
import itertools
import secrets
from functools import partial
from pathlib import Path
from typing import Any

from rlx.cluster.base import Cluster
from rlx.cluster.nodes import Machine, Node
from rlx.cluster.ray_gateway import Gateway, NodeLostError
from rlx.errors import RunError, UserError
from rlx.process.concurrency import cancel
from rlx.process.link import Launch
from rlx.process.subprocesses import NO_REPORTS, private_ray, ray_scratch
from rlx.process.worker import Worker, WorkerDiedError

_START_SECONDS = 300
_STOP_SECONDS = 20


class RayCluster(Cluster):
    nodes_are_joining = False

    async def allocate(self, folder: Path) -> list[Node]:
        settings = self.settings
        scratch = self.started.enter_context(ray_scratch())
        variables = {**NO_REPORTS, "RAY_AUTH_MODE": "token"} if settings.address else private_ray(Path(scratch))
        self._gateway = await Worker.start(Launch("Ray client", variables=variables), Gateway)
        self.started.push_async_callback(self._stop)
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self._gateway.call("connect", settings.address, scratch)
                if self.nodes_are_joining:
                    await self._gateway.call("await_nodes", settings.nodes)
                machines: list[Machine] = await self._gateway.call(
                    "reserve", settings.nodes, settings.gpus_per_node, folder
                )
        except TimeoutError:
            raise UserError(
                f"Ray and its nodes did not answer in {_START_SECONDS} s. Check cluster.address, and their load."
            ) from None
        return [Node(machine, partial(self._link, index, machine)) for index, machine in enumerate(machines)]

    async def _link(self, node: int, machine: Machine, launch: Launch) -> "_Relay":
        token = secrets.token_hex(8)
        where = await self._gateway.call("spawn", node, token, launch)
        return _Relay(self._gateway, node, token, f"{where} on {machine.address}")

    async def _stop(self) -> None:
        with contextlib.suppress(RunError, TimeoutError):  # Ray's processes end with the client's in any case
            await asyncio.wait_for(self._gateway.call("disconnect"), _STOP_SECONDS)
        await self._gateway.close()


class _Relay:
    """A `ProcessConnection` to a process on one of the nodes."""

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
