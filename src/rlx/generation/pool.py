"""The driver's side of the engines: it gives them weights, and replaces those that die."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from rlx.errors import RunError
from rlx.generation.base import EngineCapabilities
from rlx.generation.router import EngineRouter, Replicas
from rlx.process.concurrency import cancel, gather
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Completion, Request

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10

# Sends the policy's weights to these paused engines, with the frozen ones too if the second argument says so.
SendWeights = Callable[[Mapping[int, Handle], bool], Awaitable[None]]


class EnginePool:
    """The pool is a `Sampler` over all replicas. If one dies, its requests go to another, and no episode notices."""

    def __init__(self, starters: list[Callable[[], Awaitable[Handle]]], *, max_restarts: int, affinity: int) -> None:
        """Up to `affinity` requests with one prompt stay together, which saves prefills and costs some balance."""
        self._starters = starters
        self._max_restarts = max_restarts
        self._affinity = affinity
        self._send_weights: SendWeights | None = None  # of the last update, which a restarted engine repeats
        self._engines: dict[int, Handle] = {}
        self._up_to_date: dict[int, Handle] = {}  # those that have been given the weights
        self._restarting: set[int] = set()
        self._router = EngineRouter()
        self._replicas = Replicas()
        self._listeners: list[Callable[[Replicas], None]] = [self._router.use]
        self._restarts = 0
        self._idle_time_taken = time.monotonic()
        self._fault: Exception | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()  # each holder's calls are watched for stalls
        self._awake = asyncio.Event()  # cleared from `sleep` to the next `update`
        self._changed = asyncio.Event()

    async def start(self) -> EngineCapabilities:
        capabilities = await gather(*map(self._start_engine, range(len(self._starters))))
        self._up_to_date = dict(self._engines)
        self._announce()
        self._awake.set()
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in self._engines]
        return capabilities[0]

    @property
    def version(self) -> int:
        """This is the step of the weights that the engines have."""
        return self._router.version

    def subscribe(self, listener: Callable[[Replicas], None]) -> None:
        """Tell a router elsewhere which replicas are ready, now and at each change."""
        self._listeners.append(listener)
        listener(self._replicas)

    async def generate(self, request: Request) -> Completion:
        return await self._router.generate(request)

    async def release(self, episode: int) -> None:
        await self._router.release(episode)

    async def sleep(self) -> None:
        while self._restarting:  # one that is being restarted must give its device up too
            self._changed.clear()
            await self._changed.wait()
        self._awake.clear()
        async with self._updating:
            await _call_each(self._up_to_date, "sleep")

    async def update(self, version: int, send_weights: SendWeights | None = None) -> None:
        """Give the policy's weights to every engine that lives. The others get them when they have restarted.

        An engine that samples from the policy's own tensors needs no `send_weights`, and is only told their version.
        """
        async with self._updating:
            self._send_weights = send_weights
            if self._fault:
                raise self._fault
            await self._update_engines(dict(self._up_to_date), version, asleep=not self._awake.is_set())
            self._router.version = version
            self._awake.set()

    async def take_idle_share(self) -> float:
        """Return the mean share of the time since the last call in which an engine had no request."""

        async def busy_seconds(engine: Handle) -> float:
            with suppress(WorkerDiedError):
                return await engine.call("take_busy_seconds")
            return 0.0

        busy = sum(await gather(*map(busy_seconds, self._up_to_date.values()))) / len(self._starters)
        since, self._idle_time_taken = self._idle_time_taken, time.monotonic()
        return max(1.0 - busy / (self._idle_time_taken - since), 0.0)

    async def close(self) -> None:
        await cancel(self._supervisors)
        with suppress(TimeoutError):  # a chance to free shared memory, which a kill would leave behind
            await asyncio.wait_for(_call_each(self._up_to_date, "close"), _CLOSE_SECONDS)
        await gather(*(engine.close() for engine in self._engines.values()))

    def _announce(self) -> None:
        """Tell all who wait, and every router, that an engine has come or gone."""
        self._replicas = Replicas(dict(self._up_to_date), self._affinity, self._fault, self._replicas.number + 1)
        for listener in self._listeners:
            listener(self._replicas)
        self._changed.set()

    async def _update_engines(self, engines: Mapping[int, Handle], version: int, *, asleep: bool = False) -> None:
        for engine in engines.values():
            engine.excused = ("generate",)  # paused, perhaps for as long as another engine takes
        await _call_each(engines, "wake" if asleep else "pause")
        while self._send_weights and any(engine.alive for engine in engines.values()):
            living = {index: engine for index, engine in engines.items() if engine.alive}
            with suppress(WorkerDiedError):  # a collective fails for all, so the survivors begin again
                await self._send_weights(living, asleep)
                break
        await _call_each(engines, "resume", version)
        for engine in engines.values():
            engine.excused = ()

    async def _start_engine(self, index: int) -> EngineCapabilities:
        """Start an engine, and again each time that it dies meanwhile. An error that it raises is not tried again."""
        while True:  # ends, since each try but the last uses up one of the restarts
            try:
                self._engines[index] = await self._starters[index]()
                return await self._engines[index].call("start")
            except WorkerDiedError as death:
                self._count_restart(death)

    async def _supervise(self, index: int) -> None:
        try:
            while True:
                await self._restart(index, await self._engines[index].death())
        except Exception as error:
            self._fault = self._fault or error
            self._announce()

    async def _restart(self, index: int, death: WorkerDiedError) -> None:
        self._up_to_date.pop(index, None)
        self._count_restart(death, ", and its requests are repeated")
        await self._awake.wait()  # until then its device is the policy's
        self._restarting.add(index)
        try:
            await self._start_engine(index)
            async with self._updating:  # if it dies in here, the supervisor's next round sees to that
                await self._update_engines({index: self._engines[index]}, self.version)
                self._up_to_date[index] = self._engines[index]
        finally:
            self._restarting.discard(index)
            self._announce()

    def _count_restart(self, death: WorkerDiedError, consequence: str = "") -> None:
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(f"{death}\nThe cluster.max_restarts={self._max_restarts} restarts of engines are used up.")
        log.warning("%s\nIt is restarted (%d of %d)%s.", death, self._restarts, self._max_restarts, consequence)


async def _call_each(engines: Mapping[int, Handle], method: str, *args: Any) -> None:
    async def call(engine: Handle) -> None:
        with suppress(WorkerDiedError):  # its supervisor reports and replaces it
            await engine.call(method, *args)

    await gather(*map(call, engines.values()))
