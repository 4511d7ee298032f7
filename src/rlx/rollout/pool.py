"""The driver's side of the rollout workers: it hands out groups, and replaces a worker that dies."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from rlx.errors import BulkLostError, RunError, UserError
from rlx.generation.pool import EnginePool
from rlx.generation.router import Replicas
from rlx.process.concurrency import cancel, gather
from rlx.process.log_forwarding import LogReceiver
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Metrics, ScoredGroup
from rlx.rollout.groups import FAILURE_KIND, Assignment, Played

log = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSE_SECONDS = 30
# These have limits of their own, or wait for others. A worker stalls when its event loop no longer turns.
_LONG_CALLS = ("play", "on_step", "next_logs", "directed")


class WorkerPool:
    """The pool is a `Player` over all workers. If one dies, the groups that it was playing go to another."""

    def __init__(
        self,
        starters: Sequence[Callable[[], Awaitable[Handle]]],
        env_state: Mapping[str, Any] | None,
        *,
        max_restarts: int,
        serve: Callable[[Handle], Coroutine[Any, Any, None]] | None = None,
    ) -> None:
        """Each starter returns a worker whose environments have started. `env_state` is a checkpoint's, or None.

        `serve` runs beside each worker, for as long as that lives.
        """
        self._serve = serve
        self._starters = starters
        self._env_state = env_state  # the latest that is known, with which a restarted worker goes on
        self._max_restarts = max_restarts
        self._engines: EnginePool | None = None
        self._replicas = Replicas()
        self._ready: dict[int, Handle] = {}
        self._groups = Counter[int]()  # in play, by worker
        self._in_play: dict[int, Assignment] = {}  # the oldest first
        self._restarts = 0
        self._fault: Exception | None = None
        self._logs = LogReceiver(once_by=FAILURE_KIND)
        self._supervisors: list[asyncio.Task[None]] = []
        self._background: set[asyncio.Task[Any]] = set()
        self._hooks = asyncio.Lock()  # no worker joins between a step's hook and the state that follows from it
        self._changed = asyncio.Event()

    async def start(self) -> None:
        self._supervisors = [asyncio.create_task(self._supervise(index)) for index in range(len(self._starters))]
        await self._until(lambda: len(self._ready) == len(self._starters))

    async def connect(self, engines: EnginePool) -> None:
        """From now on, the workers call these engines."""
        self._engines = engines
        engines.subscribe(self._pass_on)
        await self._call_each("use_engines", self._replicas)

    async def play(self, assignment: Assignment) -> Played:
        assert self._engines
        self._in_play[id(assignment)] = assignment
        try:
            while True:  # ends, since each try but the last uses up one of the restarts
                await self._until(lambda: bool(self._living()))
                index = self._least_busy()
                self._groups[index] += 1
                try:
                    with suppress(WorkerDiedError):
                        played = await self._ready[index].call("play", assignment, self._engines.version)
                        if not self._fault:  # which may have failed some of its episodes, and is raised above
                            return played
                finally:
                    self._groups[index] -= 1
        finally:
            del self._in_play[id(assignment)]

    async def with_worker(self, work: Callable[[Handle], Awaitable[T]]) -> T:
        """Do some work on bulk with one worker. If that dies, the work gets one more try, since it may be the cause."""

        async def attempt() -> T:
            if not self._living():  # a pool that has given up still serves for the last checkpoint
                await self._until(lambda: bool(self._living()))
            return await work(self._ready[self._least_busy()])

        with suppress(WorkerDiedError):  # its supervisor reports and replaces it
            return await attempt()
        try:
            return await attempt()
        except WorkerDiedError as death:
            raise BulkLostError(f"Two rollout workers died while they handled a file of episodes. {death}") from None

    def waits(self) -> str:
        oldest = next((f" The oldest is on {each.task.origin}." for each in self._in_play.values()), "")
        return f"{len(self._in_play)} groups are in play on {len(self._living())} rollout workers.{oldest}"

    async def on_step(self, step: int, groups: Mapping[str, list[ScoredGroup]]) -> Metrics:
        """Every worker's environments hear of all groups, so they stay alike. The metrics are those of the first."""
        return (await self._call_hook("on_step", step, groups))[0]

    async def env_state(self) -> dict[str, Any]:
        await self._call_hook("env_state")
        return dict(self._env_state or {})

    async def close(self) -> None:
        async def close(worker: Handle) -> None:
            try:
                with suppress(TimeoutError, WorkerDiedError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        self._logs.show(await worker.call("close"))
            finally:
                await worker.close()

        workers = list(self._ready.values())
        await cancel(self._supervisors)
        try:
            await gather(*map(close, workers))
        finally:
            await cancel(self._background)

    def _living(self) -> list[int]:
        return [index for index, worker in self._ready.items() if worker.alive]

    def _least_busy(self) -> int:
        return min(self._living(), key=lambda index: (self._groups[index], index))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._fault and not condition():
            self._changed.clear()
            await self._changed.wait()  # for a restart or its failure
        if self._fault:
            raise self._fault

    async def _call_each(self, method: str, *args: Any) -> list[Any]:
        """Return the answers of the workers that live, in their order."""

        async def call(worker: Handle) -> list[Any]:
            with suppress(WorkerDiedError):  # its supervisor reports and replaces it
                return [await worker.call(method, *args)]
            return []

        answers = await gather(*(call(worker) for _, worker in sorted(self._ready.items())))
        return [answer for of_worker in answers for answer in of_worker]

    async def _call_hook(self, method: str, *args: Any) -> list[Any]:
        """Call a method that returns a result and the environments' state, and keep that state."""
        answers: list[Any] = []
        while not answers:
            await self._until(lambda: bool(self._living()))
            async with self._hooks:
                if answers := await self._call_each(method, *args):
                    self._env_state = _common_state([state for _, state in answers])
        return [result for result, _ in answers]

    def _pass_on(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.in_background(self._call_each("use_engines", replicas))

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        """Run this until the pool closes. Its error fails all groups."""

        async def run() -> None:
            try:
                await work
            except WorkerDiedError:
                pass  # its supervisor reports and replaces it
            except Exception as error:
                self._give_up(error)

        task = asyncio.create_task(run())
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        task.add_done_callback(lambda _: work.close())  # if it was cancelled before it began

    def _give_up(self, error: Exception) -> None:
        self._fault = self._fault or error
        self._changed.set()

    async def _supervise(self, index: int) -> None:
        try:
            while True:
                try:
                    death = await (await self._start_worker(index)).death()
                except WorkerDiedError as early_death:
                    death = early_death
                self._ready.pop(index, None)
                self._count_restart(death)
        except Exception as error:
            self._give_up(error)

    async def _start_worker(self, index: int) -> Handle:
        worker = await self._starters[index]()
        try:
            worker.excused = _LONG_CALLS
            self.in_background(self._show_logs(worker))
            if self._serve:
                self.in_background(self._serve(worker))
            async with self._hooks:
                self._env_state = await worker.call("restore", self._env_state)
                sent = None
                while sent is not self._replicas:
                    await worker.call("use_engines", sent := self._replicas)
                self._ready[index] = worker
        except BaseException:
            await worker.close()
            raise
        self._changed.set()
        return worker

    async def _show_logs(self, worker: Handle) -> None:
        while True:
            self._logs.show(await worker.call("next_logs"))

    def _count_restart(self, death: WorkerDiedError) -> None:
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise RunError(
                f"{death}\nThe cluster.max_restarts={self._max_restarts} restarts of rollout workers are used up."
            )
        log.warning(
            "%s\nIt is restarted (%d of %d), and the groups that it was playing run again.",
            *(death, self._restarts, self._max_restarts),
        )


def _common_state(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    for name, state in states[0].items():
        text = json.dumps(state, sort_keys=True)  # in which a NaN equals itself
        if any(json.dumps(other[name], sort_keys=True) != text for other in states):
            raise UserError(
                f"The rollout workers' copies of {name} return different values from state_dict, and a checkpoint "
                "holds only one. Change the state in on_step alone, and alike in every copy, or set rollout.workers=1."
            )
    return states[0]
