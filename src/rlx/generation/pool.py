"""The driver's side of the engines: it routes requests to replicas, and replaces those that die."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rlx.errors import RunError, UserError
from rlx.generation.base import EngineCapabilities
from rlx.process.concurrency import cancel, gather
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Completion, Request

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10

# Sends the policy's weights to these paused engines, with the frozen ones too if the second argument says so.
SendWeights = Callable[[Mapping[int, Handle], bool], Awaitable[None]]


class ReplicaLoad:
    """This counts the requests that one replica is answering, and the time in which it has none."""

    def __init__(self) -> None:
        self.requests = 0
        self.requests_by_prompt = Counter[int]()  # by the prompt's hash
        self._idle_seconds = 0.0  # up to `_idle_since`
        self._idle_since = time.monotonic()  # valid while there is no request

    @contextmanager
    def serving(self, prompt_hash: int) -> Iterator[None]:
        self._idle_seconds = self.idle_seconds()
        self.requests += 1
        self.requests_by_prompt[prompt_hash] += 1
        try:
            yield
        finally:
            self._idle_since = time.monotonic()
            self.requests -= 1
            self.requests_by_prompt[prompt_hash] -= 1
            if not self.requests_by_prompt[prompt_hash]:
                del self.requests_by_prompt[prompt_hash]

    def idle_seconds(self) -> float:
        return self._idle_seconds + (0.0 if self.requests else time.monotonic() - self._idle_since)

    def reset_idle_time(self) -> None:
        self._idle_seconds = 0.0
        self._idle_since = time.monotonic()


class EnginePool:
    """The pool is a `Sampler` over all replicas. If one dies, its requests go to another, and no episode notices."""

    def __init__(self, starters: list[Callable[[], Awaitable[Handle]]], *, max_restarts: int, affinity: int) -> None:
        """Up to `affinity` requests with one prompt stay together, which saves prefills and costs some balance."""
        self.version = 0  # of the weights that the engines have
        self._starters = starters
        self._max_restarts = max_restarts
        self._affinity = affinity
        self._send_weights: SendWeights | None = None  # of the last update, which a restarted engine repeats
        self._engines: dict[int, Handle] = {}
        self._up_to_date: dict[int, Handle] = {}  # those that have been given the weights
        self._restarting: set[int] = set()
        self._loads = [ReplicaLoad() for _ in starters]
        self._replica_by_episode: dict[int | None, int] = {}
        self._restarts = 0
        self._idle_time_reset = time.monotonic()
        self._fault: Exception | None = None
        self._supervisors: list[asyncio.Task[None]] = []
        self._updating = asyncio.Lock()  # each holder's calls are watched for stalls
        self._awake = asyncio.Event()  # cleared from `sleep` to the next `update`
        self._changed = asyncio.Event()

    async def start(self) -> EngineCapabilities:
        capabilities = await gather(*map(self._start_engine, range(len(self._starters))))
        self._up_to_date = dict(self._engines)
        self._awake.set()
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in self._engines]
        return capabilities[0]

    async def generate(self, request: Request) -> Completion:
        prompt_hash = hash(request.prompt_ids.tobytes())
        while True:  # ends, since each try but the last uses up one of the restarts
            while (index := self._route(request, prompt_hash)) is None:
                self._changed.clear()
                await self._changed.wait()  # for a restart or its failure
            engine, version = self._up_to_date[index], self.version
            with self._loads[index].serving(prompt_hash), suppress(WorkerDiedError):
                completion = await engine.call("generate", request)
                if (oldest := completion.versions.min(initial=version)) < version:
                    raise RunError(
                        f"The weight sync did not take effect: after that of step {version}, {engine.name} sampled "
                        f"with the weights of step {oldest}. This is a fault of the engine; resume with another."
                    )
                if request.sampling.return_kept_sets and completion.kept_sets is None:
                    raise UserError(
                        f"generation.top_p and top_k need the tokens that the sampler kept, and {engine.name} did "
                        "not return them. Remove those keys, or choose generation=vllm, sglang or torch."
                    )
                if request.sampling.return_routes and completion.routed_experts is None:
                    raise UserError(
                        f"policy.router_replay needs the experts of every token, and {engine.name} did not report "
                        "them. Remove that key, or choose generation=vllm, sglang or torch."
                    )
                return completion

    async def release(self, episode: int) -> None:
        if (earlier_replica := self._replica_by_episode.pop(episode, None)) in self._up_to_date:
            await _call_each({earlier_replica: self._up_to_date[earlier_replica]}, "release", episode)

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
            self.version = version
            self._awake.set()

    def reset_idle_time(self) -> None:
        self._idle_time_reset = time.monotonic()
        for load in self._loads:
            load.reset_idle_time()

    def idle_share(self) -> float:
        idle_seconds = sum(load.idle_seconds() for load in self._loads) / len(self._loads)
        return min(idle_seconds / (time.monotonic() - self._idle_time_reset), 1.0)

    async def close(self) -> None:
        await cancel(self._supervisors)
        with suppress(TimeoutError):  # a chance to free shared memory, which a kill would leave behind
            await asyncio.wait_for(_call_each(self._up_to_date, "close"), _CLOSE_SECONDS)
        await gather(*(engine.close() for engine in self._engines.values()))

    def _route(self, request: Request, prompt_hash: int) -> int | None:
        if self._fault:
            raise self._fault

        def cost(index: int) -> float:
            """A replica that has the prompt already is preferred, until it is `affinity` requests ahead."""
            load = self._loads[index]
            has_prompt = prompt_hash in load.requests_by_prompt
            return load.requests - (self._affinity - 0.5 if has_prompt else 0.0)

        ready = [index for index, engine in self._up_to_date.items() if engine.alive]
        earlier_replica = self._replica_by_episode.get(request.episode)
        index = earlier_replica if earlier_replica in ready else min(ready, key=cost, default=None)
        if index is not None and request.episode is not None:
            self._replica_by_episode[request.episode] = index
        return index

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
        self._up_to_date.pop(index, None)
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(f"{death}\nThe cluster.max_restarts={self._max_restarts} restarts of engines are used up.")
        log.warning(
            "%s\nIt is restarted (%d of %d), and its requests are repeated.", death, self._restarts, self._max_restarts
        )
        await self._awake.wait()  # until then its device is the policy's
        self._restarting.add(index)
        try:
            with suppress(WorkerDiedError):  # the supervisor's next round sees to that
                await self._start_engine(index)
                async with self._updating:
                    await self._update_engines({index: self._engines[index]}, self.version)
                    self._up_to_date[index] = self._engines[index]
        finally:
            self._restarting.discard(index)
            self._changed.set()


async def _call_each(engines: Mapping[int, Handle], method: str, *args: Any) -> None:
    async def call(engine: Handle) -> None:
        with suppress(WorkerDiedError):  # its supervisor reports and replaces it
            await engine.call(method, *args)

    await gather(*map(call, engines.values()))
