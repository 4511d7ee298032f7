"""The parent's handle on an object in another process."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, Protocol, Self

from rlx.errors import RunError
from rlx.process.link import Channel, Child, Launch, Received, Spawn
from rlx.process.messages import CREATE, describe_arguments
from rlx.process.serve import CANCEL, PULSE, invoke
from rlx.process.stall_watch import Vitals, has_stopped_process, wait_for_stall


class WorkerDiedError(RunError):
    """The process ended, or was ended for a stall."""


class Handle(Protocol):
    """A handle calls the methods of an object, which may be in this process, in a child, or in a Ray actor.

    The calls that are made in one turn of the event loop begin together and in order, so the object can batch them
    reproducibly.
    """

    name: str
    excused: Collection[str]  # methods that wait for someone else just now, and so are no sign of a stall

    @property
    def alive(self) -> bool: ...

    async def call(self, method: str, *args: Any) -> Any: ...

    async def share(self, value: Any) -> Any:
        """Return an argument that stands for this value, for a value that several handles of this kind are sent."""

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

    async def share(self, value: Any) -> Any:
        return value

    async def death(self) -> WorkerDiedError:
        return await asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        await self._target.close()


class Worker:
    """A worker is the handle of an object in a child process.

    A call ends with its result, its error, or the death of the process. A process that stalls is killed.
    """

    def __init__(self, name: str, child: Child, stall_timeout: float = math.inf) -> None:
        self.name = name
        self._child = child
        self._channel = Channel(child)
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
        self._channel.send(call_id, (method, args), describe_arguments(method, self.name))
        self._calls[call_id] = method, answer
        try:
            return await answer
        except asyncio.CancelledError:
            self._channel.send(call_id, (CANCEL, ()), "A cancellation")
            raise
        finally:
            del self._calls[call_id]

    async def share(self, value: Any) -> Any:
        return value

    def vitals(self) -> Vitals:
        methods = frozenset(method for method, _ in self._calls.values())
        return Vitals(methods, (self._answers, self._progress), time.monotonic() - self._last_message_time)

    async def death(self) -> WorkerDiedError:
        return await asyncio.shield(self._listener)

    async def close(self) -> None:
        """Kill the process, whatever it is doing."""
        await self._child.kill()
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
        ending = await self._child.ending()
        if stall_watch:
            stall_watch.cancel()
        cause = self._stall or f"{ending}. Its own error, if any, is above; signal 9 often means that memory ran out."
        death = WorkerDiedError(f"The {self.name} (pid {self._child.pid}) {cause}")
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
        is_stopped = partial(has_stopped_process, self._child.pid)
        self._stall = await wait_for_stall(self._stall_timeout, self.vitals, lambda: self.excused, is_stopped)
        await self._child.kill()


StartWorker = Callable[[str, Callable[[], Any]], Awaitable[Handle]]  # from a name and a factory
