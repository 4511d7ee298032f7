"""The parent's handle on an object in another process."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Protocol, Self

from rlx.errors import RunError
from rlx.process import progress
from rlx.process.link import Channel, Child, Launch, ProcessConnection, Received, Spawn
from rlx.process.serve import CANCEL, CREATE, PULSE, invoke

_START_SECONDS = 3600.0  # a first start may download a large model


class WorkerDiedError(RunError):
    """The process ended, or was ended for a stall."""


class Handle(Protocol):
    """A handle calls the methods of an object, which may be in this process or in another."""

    name: str
    excused: Collection[str]  # methods that wait for someone else just now, and so are no sign of a stall

    @property
    def alive(self) -> bool: ...

    async def call(self, method: str, *args: Any) -> Any: ...

    async def death(self) -> WorkerDiedError:
        """Waits until the process ends, if ever."""

    async def close(self) -> None: ...


class InProcessHandle:
    """This is the handle of an object in this very process. Its calls are plain calls, and it never dies."""

    alive = True
    excused: Collection[str] = ()

    def __init__(self, name: str, target: Any) -> None:
        self.name = name
        self._target = target

    async def call(self, method: str, *args: Any) -> Any:
        return await invoke(self._target, method, args)

    async def death(self) -> WorkerDiedError:
        return await asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        await self._target.close()


class Worker:
    """A worker is the handle of an object in another process.

    A call ends with its result, its error, or the death of the process. A process that stalls is killed.
    """

    def __init__(self, name: str, connection: ProcessConnection, stall_timeout: float) -> None:
        self.name = name
        self._connection = connection
        self._channel = Channel(connection)
        self._stall_timeout = stall_timeout
        self.excused: Collection[str] = ()
        self._ids = itertools.count()
        self._calls: dict[int, tuple[str, asyncio.Future[Any]]] = {}
        self._answers = 0
        self._progress = 0  # the count in its latest heartbeat
        self._last_message_time = time.monotonic()
        self._stall: str | None = None
        self._listener = asyncio.create_task(self._listen())

    @classmethod
    async def start(
        cls, launch: Launch, factory: Callable[[], Any], *, spawn: Spawn = Child.spawn, stall_timeout: float = math.inf
    ) -> Self:
        """Build the object there with `factory`, which must be picklable. `stall_timeout` is the longest stall."""
        worker = cls(launch.name, await spawn(launch), stall_timeout)
        try:
            await worker.call(CREATE, factory)
        except BaseException:
            await worker.close()
            raise
        return worker

    @property
    def alive(self) -> bool:
        return not self._listener.done()

    async def call(self, method: str, *args: Any) -> Any:
        if not self.alive:
            raise self._listener.result()
        call_id = next(self._ids)
        answer = asyncio.get_running_loop().create_future()
        subject = "The constructor" if method == CREATE else f"The arguments of `{method}`"
        self._channel.send(call_id, (method, args), f"{subject} for the {self.name}")
        self._calls[call_id] = method, answer
        try:
            return await answer
        except asyncio.CancelledError:
            self._channel.send(call_id, (CANCEL, ()), "A cancellation")
            raise
        finally:
            del self._calls[call_id]

    async def death(self) -> WorkerDiedError:
        return await asyncio.shield(self._listener)

    async def close(self) -> None:
        """Kill the process, whatever it is doing."""
        await self._connection.kill()
        await self.death()

    async def _listen(self) -> WorkerDiedError:
        stall_watch = asyncio.create_task(self._kill_when_stalled()) if math.isfinite(self._stall_timeout) else None
        while messages := await self._channel.receive():
            self._last_message_time = time.monotonic()
            for message in messages:
                if message.call_id == PULSE:
                    self._progress = message.content
                elif message.call_id in self._calls:  # unless it was cancelled
                    self._end_call(message)
        ending = await self._connection.ending()
        if stall_watch:
            stall_watch.cancel()
        cause = self._stall or f"{ending}. Its own error, if any, is above; signal 9 often means that memory ran out."
        death = WorkerDiedError(f"The {self.name} ({self._connection.where}) {cause}")
        for _, answer in self._calls.values():
            if not answer.done():
                answer.set_exception(death)
        return death

    def _end_call(self, reply: Received) -> None:
        _, answer = self._calls[reply.call_id]
        if answer.done():
            return
        self._answers += 1
        result, error = (None, reply.error) if reply.error else reply.content
        if error is None:
            answer.set_result(result)
        else:
            answer.set_exception(error)

    async def _kill_when_stalled(self) -> None:
        def activity() -> object:
            if all(method in self.excused for method, _ in self._calls.values()):
                return object()  # it never equals the last value, so the wait starts afresh
            progress.tick()  # whoever waits for this process need not judge it too
            return self._answers, self._progress

        def frozen() -> bool:
            return time.monotonic() - self._last_message_time > self._stall_timeout / 2

        def stall_timeout() -> float:
            """Return the timeout in seconds.

            It is longer for a blocked worker, which may be waiting for a frozen one.
            """
            starting = any(method in (CREATE, "start") for method, _ in self._calls.values())
            seconds = self._stall_timeout if frozen() else 1.5 * self._stall_timeout
            return max(seconds, _START_SECONDS) if starting else seconds

        await progress.stall(stall_timeout, activity)
        methods = ", ".join(sorted({method for method, _ in self._calls.values()}))
        state = "it gave no sign of life" if frozen() else "it was alive but blocked, as when it waits for another"
        self._stall = (
            f"stalled: the run waited {stall_timeout():g} s (cluster.stall_timeout) for its {methods}, and {state}."
        )
        await self._connection.kill()


StartWorker = Callable[[str, Callable[[], Any]], Awaitable[Worker]]  # from a name and a factory
