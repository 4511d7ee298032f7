"""One process that takes many calls at once, and is replaced when one of them hangs or ends it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from rlx.process import progress
from rlx.process.concurrency import gather
from rlx.process.link import Launch
from rlx.process.pool import KillableProcess
from rlx.process.timeouts import fair_timeout
from rlx.process.worker import WorkerDiedError

_PING_SECONDS = 5.0


class DisturbedError(Exception):
    """The process froze or ended during a call. Any of the calls in it may be to blame."""


class SharedProcess:
    """A shared process is one child process that serves many calls at once.

    The object there needs a method `ping`, which shows that its event loop still turns.
    """

    def __init__(self, launch: Launch, factory: Callable[[], Any]) -> None:
        self._launch = launch
        self._factory = factory
        self._current: KillableProcess | None = None
        self._calls: Counter[KillableProcess] = (
            Counter()
        )  # in progress; a process that was replaced lives until its last
        self._starting = asyncio.Lock()  # a start has its own time limit

    async def start(self) -> KillableProcess:
        async with self._starting:
            if self._current is None or not self._current.alive:
                self._current = await KillableProcess.start(self._launch, self._factory)
            return self._current

    async def call(self, method: str, *args: Any, timeout: float, cancellable: bool) -> Any:
        """Raises TimeoutError only for the call's own slowness. What is not `cancellable` ends with its process."""
        process = await self.start()
        self._calls[process] += 1
        try:
            async with fair_timeout(timeout):
                return await process.call(method, *args)
        except TimeoutError:
            if not cancellable:
                self._retire(process)
            if await _responds_to_ping(process, min(timeout, _PING_SECONDS)):
                raise
            self._retire(process)
            await process.kill()
            raise DisturbedError from None
        except WorkerDiedError:
            self._retire(process)
            raise DisturbedError from None
        finally:
            progress.tick()
            self._calls[process] -= 1
            if not self._calls[process] and process is not self._current:
                del self._calls[process]
                await process.finish()

    async def close(self) -> None:
        processes = {self._current, *self._calls}
        self._current = None
        await gather(*(process.finish() for process in processes if process))

    def _retire(self, process: KillableProcess) -> None:
        if self._current is process:
            self._current = None


async def _responds_to_ping(process: KillableProcess, seconds: float) -> bool:
    try:
        async with fair_timeout(seconds):
            await process.call("ping")
    except (TimeoutError, WorkerDiedError):
        return False
    return True
