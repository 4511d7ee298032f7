"""The driver's side of the engines: replicas that act as one, and are replaced when they die."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rlx.errors import RunError
from rlx.generation.base import EngineCapabilities
from rlx.process.concurrency import cancel, gather
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Completion, Request

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10

# To these paused engines, by their numbers; with the frozen weights too, if the second argument says so.
SendWeights = Callable[[Mapping[int, Handle], bool], Awaitable[None]]


class Load:
    """The requests that one replica is answering, and how long it has had none."""

    def __init__(self) -> None:
        self.requests = 0
        self.prompts = Counter[int]()
        self._idle, self._idle_since = 0.0, time.monotonic()

    @contextmanager
    def serving(self, prompt: int) -> Iterator[None]:
        self._add(prompt, +1)
        try:
            yield
        finally:
            self._add(prompt, -1)

    def take_idle_seconds(self) -> float:
        self._add(0, 0)
        idle, self._idle = self._idle, 0.0
        return idle

    def _add(self, prompt: int, change: int) -> None:
        now = time.monotonic()
        self._idle += 0.0 if self.requests else now - self._idle_since
        self._idle_since = now
        self.requests += change
        self.prompts[prompt] += change
        if not self.prompts[prompt]:
            del self.prompts[prompt]


class EnginePool:
    """A `Sampler`. A request whose engine dies is put to another, so its episode never learns of that."""

    def __init__(self, starters: list[Callable[[], Awaitable[Handle]]], *, max_restarts: int, affinity: int) -> None:
        """Up to `affinity` requests with one prompt stay together, which saves prefills and costs some balance."""
        self._starters, self._max_restarts, self._affinity = starters, max_restarts, affinity
        self.send_weights: SendWeights | None = None  # unless the engine samples from the policy's own
        self._engines: dict[int, Handle] = {}
        self._current: dict[int, Handle] = {}  # those that have been given the weights
        self._loading: set[int] = set()
        self._loads = [Load() for _ in starters]
        self._homes: dict[int | None, int] = {}  # by episode
        self._version, self._restarts, self._measured = 0, 0, time.monotonic()
        self._fault: Exception | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()  # each holder's calls are watched for stalls
        self._awake = asyncio.Event()  # cleared from `sleep` to the next `update`
        self._changed = asyncio.Event()

    async def start(self) -> EngineCapabilities:
        needs = await gather(*map(self._start_engine, range(len(self._starters))))
        self._current = dict(self._engines)
        self._awake.set()
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in self._engines]
        return needs[0]

    async def generate(self, request: Request) -> Completion:
        prompt = hash(request.prompt_ids.tobytes())
        while True:  # ends, since each turn but the last uses up one of the restarts
            while (index := self._choose(request, prompt)) is None:
                self._changed.clear()
                await self._changed.wait()  # for a restart or its failure
            engine, version = self._current[index], self._version
            with self._loads[index].serving(prompt), suppress(WorkerDiedError):
                completion = await engine.call("generate", request)
                if (oldest := completion.versions.min(initial=version)) < version:
                    raise RunError(
                        f"The weight sync did not take effect: after that of step {version}, {engine.name} sampled "
                        f"with the weights of step {oldest}. This is a fault of the engine; resume with another."
                    )
                return completion

    async def release(self, episode: int) -> None:
        if (home := self._homes.pop(episode, None)) in self._current:
            await _each({home: self._current[home]}, "release", episode)

    async def sleep(self) -> None:
        while self._loading:  # one that is being restarted must give its device up too
            self._changed.clear()
            await self._changed.wait()
        self._awake.clear()
        async with self._updating:
            await _each(self._current, "sleep")

    async def update(self, version: int) -> None:
        """Give the policy's weights to every engine that lives. The others get them when they have restarted."""
        async with self._updating:
            if self._fault:
                raise self._fault
            await self._give(dict(self._current), version, asleep=not self._awake.is_set())
            self._version = version
            self._awake.set()

    def take_idle_share(self) -> float:
        """Of the time since the last call, the mean share in which an engine had no request."""
        idle, now = sum(load.take_idle_seconds() for load in self._loads), time.monotonic()
        elapsed, self._measured = now - self._measured, now
        return min(idle / len(self._loads) / elapsed, 1.0)

    async def close(self) -> None:
        await cancel(self._supervisors)
        with suppress(TimeoutError):  # a chance to free shared memory, which a kill would leave behind
            await asyncio.wait_for(_each(self._current, "close"), _CLOSE_SECONDS)
        await gather(*(engine.close() for engine in self._engines.values()))

    def _choose(self, request: Request, prompt: int) -> int | None:
        if self._fault:
            raise self._fault

        def burden(index: int) -> float:
            load = self._loads[index]
            return load.requests - (self._affinity - 0.5) * (prompt in load.prompts)

        ready = [index for index, engine in self._current.items() if engine.alive]
        home = self._homes.get(request.episode)
        index = home if home in ready else min(ready, key=burden, default=None)
        if index is not None and request.episode is not None:
            self._homes[request.episode] = index
        return index

    async def _give(self, engines: Mapping[int, Handle], version: int, *, asleep: bool = False) -> None:
        for engine in engines.values():
            engine.excused = ("generate",)  # paused, perhaps for as long as another engine takes
        await _each(engines, "wake" if asleep else "pause")
        while self.send_weights and (living := {index: engine for index, engine in engines.items() if engine.alive}):
            with suppress(WorkerDiedError):  # a collective fails for all, so the survivors begin again
                await self.send_weights(living, asleep)
                break
        await _each(engines, "resume", version)
        for engine in engines.values():
            engine.excused = ()

    async def _start_engine(self, index: int) -> EngineCapabilities:
        self._engines[index] = await self._starters[index]()
        return await self._engines[index].call("start")

    async def _supervise(self, index: int) -> None:
        try:
            while True:
                await self._restart(index, await self._engines[index].death())
        except Exception as error:
            self._fault = self._fault or error
            self._changed.set()

    async def _restart(self, index: int, death: WorkerDiedError) -> None:
        self._current.pop(index, None)
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(f"{death}\nThe cluster.max_restarts={self._max_restarts} restarts of engines are used up.")
        log.warning(
            "%s\nIt is restarted (%d of %d), and its requests are repeated.", death, self._restarts, self._max_restarts
        )
        await self._awake.wait()  # until then its device is the policy's
        self._loading.add(index)
        try:
            with suppress(WorkerDiedError):  # the next turn of the supervisor sees to that
                await self._start_engine(index)
                async with self._updating:
                    await self._give({index: self._engines[index]}, self._version)
                    self._current[index] = self._engines[index]
        finally:
            self._loading.discard(index)
            self._changed.set()


async def _each(engines: Mapping[int, Handle], method: str, *args: Any) -> None:
    async def call(engine: Handle) -> None:
        with suppress(WorkerDiedError):  # its supervisor reports and replaces it
            await engine.call(method, *args)

    await gather(*map(call, engines.values()))
