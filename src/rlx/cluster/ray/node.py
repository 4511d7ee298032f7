"""The driver's side of one node of a Ray cluster: it starts actors there, and notices when the node is lost."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlx.cluster.nodes import Machine, Node
from rlx.cluster.ray.actor import Actor
from rlx.cluster.ray.client import repeating
from rlx.cluster.ray.handle import RayHandle
from rlx.cluster.ray.node_actor import NodeActor
from rlx.errors import RunError, UserError, first_line
from rlx.process import progress
from rlx.process.calls import call
from rlx.process.concurrency import cancel, gather
from rlx.process.link import Launch
from rlx.process.messages import CREATE
from rlx.process.stall_watch import beat_seconds
from rlx.process.timeouts import fair_timeout
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import required

_LEAST_PATIENCE_SECONDS = 10.0  # for a node that is merely busy, however low cluster.stall_timeout is
_MOST_RETURN_SECONDS = 60.0
_LEAST_START_SECONDS = 60.0  # for Ray to start a process
_KILL_SECONDS = 5.0
_MOST_CALLS = 10**6  # in progress at one actor, where Ray's default of 1,000 would queue episodes behind others


class RayNode(Node):
    """This is one bundle of the run's placement group. Ray moves a bundle to another machine if its own is lost.

    A silent node is given up after half of `cluster.stall_timeout`, and a replacement is awaited for up to a quarter.
    So the run goes on or ends within that time.
    """

    def __init__(self, group: PlacementGroup, index: int, folder: Path, stall_timeout: float) -> None:
        self._strategy = PlacementGroupSchedulingStrategy(group, index)
        self._group = group
        self._index = index
        self._folder = folder
        self._stall_timeout = stall_timeout
        self._silence_seconds = max(stall_timeout / 2, _LEAST_PATIENCE_SECONDS)
        self._return_seconds = min(max(stall_timeout / 4, _LEAST_PATIENCE_SECONDS), _MOST_RETURN_SECONDS)
        self._machine: Machine | None = None  # from `connect` on
        self._actor: Any = None
        self._watch: asyncio.Task[None] | None = None  # it ends when the node is lost
        self._loss = ""  # how that showed
        self._no_return: RunError | None = None
        self._connecting = asyncio.Lock()  # each holder has a time limit
        self._handles: dict[int, RayHandle] = {}  # by pid
        self._starting: set[int] = set()
        self._stopped: set[int] = set()
        self._heartbeats = 0

    @property
    def machine(self) -> Machine:
        return required(self._machine)

    async def connect(self) -> None:
        """Start the node's own actor. This waits for as long as the bundle has no machine."""
        await self.close()
        while True:
            with contextlib.suppress(ray.exceptions.RayError):  # it was placed on a machine that had just gone
                self._actor = await call(self._new_node_actor)
                machine = await self._ask("describe", self._folder)
                break
            await asyncio.sleep(0.5)
        if isinstance(machine, UserError):
            raise machine
        self._machine = machine
        self._watch = asyncio.create_task(self._watch_for_loss())

    async def ready(self) -> None:
        async with self._connecting:
            if not self._watch or self._watch.done():
                await self._reconnect()

    async def check_after(self, error: RunError) -> None:
        """Raise unless this node still answers, or another machine takes its place."""
        if self._actor:
            with contextlib.suppress(_NodeLostError, ray.exceptions.RayError):
                await self._unless_lost(self._ask("stopped", []))
                return
        await self.close()
        try:
            await self.ready()
        except RunError as loss:
            raise RunError(f"{error}\n{loss}") from None

    async def close(self) -> None:
        actor, self._actor = self._actor, None
        await cancel([self._watch] if self._watch else [])
        if actor:
            await _kill_actor(actor)

    async def _reconnect(self) -> None:
        if self._no_return:
            raise self._no_return
        try:
            async with fair_timeout(self._return_seconds):
                await self.connect()
        except TimeoutError:
            self._no_return = RunError(
                f"The node {self.machine.address} is lost, {self._loss or 'which Ray can no longer reach.'} It did "
                f"not come back, and no other took its place within {self._return_seconds:g} s. Add a node or lower "
                "cluster.nodes, and resume."
            )
            raise self._no_return from None

    def _new_node_actor(self) -> Any:
        gpus = self._group.bundle_specs[self._index].get("GPU", 0)
        return self._new_actor(f"node {self._index}", NodeActor, gpus).remote()

    def _new_actor(self, name: str, base: type, gpus: float = 0) -> Any:
        """The class gets the name too, since that is what `ps` shows. Ray's own name must differ from a dead one's."""
        return ray.remote(
            num_cpus=0,
            num_gpus=gpus,
            max_concurrency=_MOST_CALLS,
            enable_task_events=False,  # or each turn of each episode leaves a record at the head
        )(type(name, (base,), {})).options(name=f"{name} ({secrets.token_hex(3)})", scheduling_strategy=self._strategy)

    async def _launch(
        self, launch: Launch, factory: Callable[[], Any], stall_timeout: float, plain_process: bool
    ) -> Handle:
        actor, groups = await self._start_actor(launch, plain_process)
        pid = groups[0]
        self._handles[pid] = handle = RayHandle(
            launch.name,
            f"pid {pid} on {self.machine.address}",
            actor,
            stall_timeout=stall_timeout,
            is_stopped=partial(self._is_stopped, pid),
            kill=partial(self._kill, actor, self._actor, groups),
        )
        try:
            await handle.call(CREATE, factory)
        except BaseException:
            await handle.close()
            raise
        return handle

    async def _start_actor(self, launch: Launch, plain_process: bool) -> tuple[Any, list[int]]:
        """Return the actor and its process groups, of which the first has its pid."""
        actor = await call(lambda: self._new_actor(launch.name, Actor).remote(launch, plain_process))

        seconds = max(self._stall_timeout, _LEAST_START_SECONDS)
        try:
            async with fair_timeout(seconds):
                return actor, await self._unless_lost(repeating(actor.prepare.remote))
        except BaseException as error:
            await _kill_actor(actor)
            if isinstance(error, ray.exceptions.RayTaskError):
                raise error.cause from None
            if not isinstance(error, TimeoutError | ray.exceptions.RayError | _NodeLostError):
                raise
            cause = (
                f"Ray gave it no process in {seconds:g} s." if isinstance(error, TimeoutError) else first_line(error)
            )
            raise WorkerDiedError(f"The {launch.name} did not start on {self.machine.address}: {cause}") from None

    def _is_stopped(self, pid: int) -> bool:
        """Answer from the last heartbeat, and have the next one look at this process."""
        self._starting.add(pid)
        return pid in self._stopped

    async def _kill(self, actor: Any, node_actor: Any, groups: list[int]) -> None:
        """`node_actor` is that of the actor's own machine, which another may have replaced since."""
        self._handles.pop(groups[0], None)
        await _kill_actor(actor)
        with contextlib.suppress(_NodeLostError, ray.exceptions.RayError):  # whatever is left there goes with Ray
            await self._unless_lost(repeating(partial(node_actor.kill.remote, groups)))

    async def _ask(self, method: str, *args: Any) -> Any:
        return await repeating(partial(getattr(self._actor, method).remote, *args))

    async def _unless_lost(self, work: Awaitable[Any]) -> Any:
        task, watch = asyncio.ensure_future(work), self._watch
        try:
            if watch and not watch.done():
                await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise _NodeLostError(f"The node is lost, {self._loss}")
            return task.result()
        finally:
            await cancel([task])

    async def _watch_for_loss(self) -> None:
        beat = beat_seconds(self._stall_timeout)

        async def ask_for_heartbeats() -> None:
            while True:
                starting, self._starting = list(self._starting), set()
                self._stopped = await self._ask("stopped", starting)
                self._heartbeats += 1
                await asyncio.sleep(beat)

        async def give_up_on_silence() -> None:
            await progress.stall(lambda: self._silence_seconds - beat, lambda: self._heartbeats, beat)
            raise _NodeLostError(f"which gave no sign of life for {self._silence_seconds:g} s.")

        try:
            await gather(ask_for_heartbeats(), give_up_on_silence(), self._ask("ending"))
        except ray.exceptions.RayError:
            self._loss = "which Ray can no longer reach."
        except _NodeLostError as silence:
            self._loss = str(silence)
        for handle in self._handles.values():
            handle.note_lost_node(self._loss)


class _NodeLostError(Exception):
    """The node gives no sign of life."""


async def _kill_actor(actor: Any) -> None:
    with contextlib.suppress(TimeoutError, ray.exceptions.RayError):  # it goes with the placement group in any case
        async with asyncio.timeout(_KILL_SECONDS):
            await call(ray.kill, actor)
