"""Processes for work that may never end. A call that runs out of time is killed, not merely abandoned."""

import asyncio
from collections.abc import Callable
from typing import Any

from rlx.errors import RunError
from rlx.process.link import Launch
from rlx.process.worker import Worker, WorkerDiedError

_START_SECONDS = 120


class KillablePool:
    def __init__(self, name: str, factory: Callable[[], Any], size: int, timeout: float) -> None:
        self._name, self._factory, self._size, self._timeout = name, factory, size, timeout
        self._slots = asyncio.Semaphore(size)  # its holders are each bound by the two time limits
        self._idle: list[Worker] = []

    async def start(self) -> None:
        async def add() -> None:
            self._idle.append(await self._start_worker())

        await asyncio.gather(*(add() for _ in range(self._size)))

    async def call(self, method: str, *args: Any) -> Any:
        """Raises TimeoutError. The clock starts when a process takes the call, so a queue fails nobody."""
        async with self._slots:
            worker = self._idle.pop() if self._idle else await self._start_worker()
            try:
                result = await asyncio.wait_for(worker.call(method, *args), self._timeout)
            except BaseException as error:
                await worker.close()
                if isinstance(error, WorkerDiedError):  # one call's failure, since the pool replaces the process
                    raise RuntimeError(str(error)) from None
                raise
            self._idle.append(worker)
            return result

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _start_worker(self) -> Worker:
        try:
            return await asyncio.wait_for(Worker.start(Launch(self._name), self._factory), _START_SECONDS)
        except TimeoutError:
            raise RunError(
                f"The {self._name} did not start in {_START_SECONDS} s. Is the machine overloaded?"
            ) from None
