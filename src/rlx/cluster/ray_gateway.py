"""All that touches Ray: the client, which reserves the nodes, and the actor that starts processes on each."""

import asyncio
import logging
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

import tenacity

from rlx.cluster.nodes import Machine
from rlx.errors import RunError, UserError, first_line
from rlx.process.link import Child, Launch
from rlx.process.subprocesses import end_with_this_process

_PLACEMENT_SECONDS = 30
_NODE_RETURN_SECONDS = 60


class NodeLostError(RunError):
    """A node's actor has gone, and its processes with it."""


class NodeActor:
    """This is the Ray actor of one node. It starts workers there, knows them by tokens, and relays their frames.

    It holds the node's share of the placement group, and its workers end when it does.
    """

    def __init__(self) -> None:
        if home := os.environ.get("RLX_HOME"):  # Ray's own is a scratch folder, and the model cache is in the real one
            os.environ["HOME"] = home
        self._children: dict[str, Child] = {}
        self._early_frames: dict[str, dict[int, bytes]] = {}  # Ray may deliver calls out of order
        self._next_frame: dict[str, int] = {}

    async def describe(self, folder: Path) -> Machine:
        import ray

        address = ray.util.get_node_ip_address()
        if not (folder / "run.json").exists():
            raise UserError(f"The node {address} does not see {folder}. Put run.dir on a file system that all share.")
        return Machine.here(address, list(map(str, ray.get_gpu_ids())))

    async def spawn(self, token: str, launch: Launch) -> str:
        self._children[token] = await Child.spawn(launch)
        self._early_frames[token] = {}
        self._next_frame[token] = 0
        return self._children[token].where

    async def send(self, token: str, number: int, frame: bytes) -> None:
        if child := self._children.get(token):
            self._early_frames[token][number] = frame
            while self._next_frame[token] in self._early_frames[token]:
                child.send(self._early_frames[token].pop(self._next_frame[token]))
                self._next_frame[token] += 1

    async def receive(self, token: str) -> bytes:
        return await self._children[token].receive() if token in self._children else b""

    async def kill(self, token: str) -> None:
        if child := self._children.get(token):
            await child.kill()

    async def ending(self, token: str) -> str:
        if not (child := self._children.pop(token, None)):
            return "was lost with its node's Ray actor"
        del self._early_frames[token], self._next_frame[token]
        return await child.ending()


class Gateway:
    """The gateway is the Ray client, in a process of its own. It reserves the nodes and calls their actors."""

    def __init__(self) -> None:
        self._ray: Any = None  # the module, which `connect` imports
        self._actors: list[Any] = []

    def connect(self, address: str | None, scratch: str) -> None:
        import ray

        end_with_this_process()
        self._ray = ray
        if address and address != "auto":
            _check_listening(address)
        local = {"include_dashboard": False, "_temp_dir": scratch, "object_store_memory": 2**29}
        try:
            self._ray.init(address or "local", logging_level=logging.ERROR, **({} if address else local))
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            if not address:
                raise RunError(f"Ray did not start: {first_line(error)}") from None
            raise UserError(
                f"Cannot join Ray at cluster.address={address}: {first_line(error)}\nThe cluster must run the same "
                "versions of Ray and Python, and RAY_AUTH_TOKEN or ~/.ray/auth_token must hold its token."
            ) from None
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Ray has set a handler that exits

    async def await_nodes(self, count: int) -> None:
        while sum(node["Alive"] for node in self._ray.nodes()) < count:
            await asyncio.sleep(0.5)  # the caller has a limit

    async def reserve(self, nodes: int, gpus: int | None, folder: Path) -> list[Machine]:
        from ray.util.placement_group import placement_group
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        ray = self._ray
        gpus = _gpus_per_node(nodes, gpus, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        bundle = {"CPU": 1} | ({"GPU": gpus} if gpus else {})
        group = placement_group([bundle] * nodes, strategy="STRICT_SPREAD")
        deadline = time.monotonic() + _PLACEMENT_SECONDS
        while not group.wait(1):
            # Ray tells nothing of why a group is pending. Give the last job's processes a moment to leave.
            if ray.util.placement_group_table(group)["stats"]["scheduling_attempt"] > 4 or time.monotonic() > deadline:
                free = {name: ray.available_resources().get(name, 0) for name in bundle}
                raise UserError(
                    f"The Ray cluster is busy: cluster.nodes={nodes} needs {bundle} on each of as many nodes, and "
                    f"{free} is free in all. Stop the other work, or ask for less."
                )
        actor = ray.remote(num_cpus=1, num_gpus=gpus, max_restarts=-1)(NodeActor)
        self._actors = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index in range(nodes)
        ]
        return await asyncio.gather(*(self.relay(index, "describe", folder) for index in range(nodes)))

    async def spawn(self, node: int, token: str, launch: Launch) -> str:
        """Waits a while for an actor that Ray is restarting."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(NodeLostError), wait=tenacity.wait_fixed(1)
        )
        try:
            async with asyncio.timeout(_NODE_RETURN_SECONDS):  # a single attempt may hang too
                return await retrying(self.relay, node, "spawn", token, launch)
        except TimeoutError:
            raise RunError(
                f"The {launch.name} cannot start: node {node} has left the Ray cluster, and none took its place within "
                f"{_NODE_RETURN_SECONDS} s. Add a node or lower cluster.nodes, and resume."
            ) from None

    async def relay(self, node: int, method: str, *args: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return await getattr(self._actors[node], method).remote(*args)
        except errors.RayTaskError as error:
            raise error.cause from None
        except errors.RayError as error:
            raise NodeLostError(first_line(error)) from None

    def disconnect(self) -> None:
        if self._ray is not None:
            self._ray.shutdown()


def _check_listening(address: str) -> None:
    """Raises at once if nothing listens at the address. Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=10).close()
    except OSError as error:
        raise UserError(
            f"Nothing answers at cluster.address={address}: {error.strerror or error}. Give the HOST:PORT that "
            "`ray start --head` printed, or null to start a Ray here."
        ) from None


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
