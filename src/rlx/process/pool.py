"""Processes for work that may never end. A call that runs out of time is killed, not merely abandoned."""

import asyncio
from collections.abc import Callable
from typing import Any, Self

import psutil

from rlx.errors import RunError
from rlx.process import progress
from rlx.process.concurrency import cancel, gather
from rlx.process.link import Child, Launch
from rlx.process.messages import SerializationError
from rlx.process.timeouts import fair_timeout
from rlx.process.worker import Worker, WorkerDiedError

_START_SECONDS = 600.0  # a user's module may load a model when it is imported
_EXIT_SECONDS = 3.0
_STARVED_SECONDS = 60.0  # beyond ten times its limit, for a call that gets no processor


class KillableProcess:
    """This is an object in a child process on this machine, which can be killed in the middle of a call."""

    def __init__(self, child: Child, worker: Worker) -> None:
        self._child = child
        self._worker = worker

    @classmethod
    async def start(cls, launch: Launch, factory: Callable[[], Any]) -> Self:
        child = await Child.spawn(launch)

        async def spawned(_: Launch) -> Child:
            return child

        try:
            async with fair_timeout(_START_SECONDS):
                return cls(child, await Worker.start(launch, factory, spawn=spawned))
        except TimeoutError:
            raise RunError(
                f"The {launch.name} did not start in {_START_SECONDS:g} s. Is the machine overloaded?"
            ) from None
        finally:
            progress.tick()

    @property
    def alive(self) -> bool:
        return self._worker.alive

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await self._worker.call(method, *args)
        except SerializationError as error:  # what one reward returns fails its episode, and not the run
            raise RuntimeError(str(error)) from None

    def processor_seconds(self) -> float:
        """Return the CPU time that the process has used so far, or 0 once it is gone."""
        try:
            times = psutil.Process(self._child.pid).cpu_times()
        except psutil.NoSuchProcess:
            return 0.0
        return times.user + times.system

    async def kill(self) -> None:
        await self._worker.close()

    async def finish(self) -> None:
        """Gives the process a moment to exit as Python does, which flushes its files, and then kills it."""
        self._child.hang_up()
        exiting = asyncio.ensure_future(self._worker.death())
        try:
            await asyncio.wait([exiting], timeout=_EXIT_SECONDS)
        finally:
            await self.kill()


class KillablePool:
    """This is a process pool that kills a call which runs out of time, and all that the call has started.

    Each process takes one call at a time, and is started when it is first needed.
    """

    def __init__(
        self,
        name: str,
        factory: Callable[[], Any],
        size: int,
        timeout: float,
        *,
        by_processor_time: bool = False,
        variables: dict[str, str] | None = None,
    ) -> None:
        """With `by_processor_time`, a time-out is the call's own doing, however busy the machine is."""
        self._launch = Launch(name, variables=variables or {})
        self._factory = factory
        self._size = size
        self._timeout = timeout
        self._by_processor_time = by_processor_time
        self._slots = asyncio.Semaphore(size)  # its holders are each bound by the two time limits
        self._idle: list[KillableProcess] = []

    async def start(self, share: Callable[[int], int] = int) -> None:
        """`share` gives this pool's part of its size, where several processes have such a pool. It keeps at least 1."""
        self._size = max(share(self._size), 1)
        self._slots = asyncio.Semaphore(self._size)

        async def add() -> None:
            self._idle.append(await KillableProcess.start(self._launch, self._factory))

        await gather(*(add() for _ in range(self._size)))

    async def call(self, method: str, *args: Any) -> Any:
        """Raises TimeoutError. The clock starts when a process takes the call, so a queue fails nobody."""
        async with self._slots:
            self._idle = [process for process in self._idle if process.alive]
            process = self._idle.pop() if self._idle else await KillableProcess.start(self._launch, self._factory)
            try:
                if self._by_processor_time:
                    result = await self._within_processor_time(process, method, args)
                else:
                    async with fair_timeout(self._timeout):
                        result = await process.call(method, *args)
            except BaseException as error:
                await process.kill()
                if isinstance(error, WorkerDiedError):  # one call's failure, since the pool replaces the process
                    raise RuntimeError(str(error)) from None
                raise
            finally:
                progress.tick()
            self._idle.append(process)
            return result

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        # Only a user's code has files to flush, and that is never timed by the processor.
        await gather(*(process.kill() if self._by_processor_time else process.finish() for process in idle))

    async def _within_processor_time(self, process: KillableProcess, method: str, args: tuple[Any, ...]) -> Any:
        limit = process.processor_seconds() + self._timeout
        interval = min(self._timeout / 10, 0.5)
        calling = asyncio.create_task(process.call(method, *args))
        try:
            for _ in range(round((10 * self._timeout + _STARVED_SECONDS) / interval)):
                await asyncio.wait([calling], timeout=interval)
                if calling.done():
                    return calling.result()
                if process.processor_seconds() > limit:
                    raise TimeoutError
            raise RuntimeError(f"The {self._launch.name} gets no processor time. Is the machine overloaded?")
        finally:
            await cancel([calling])
