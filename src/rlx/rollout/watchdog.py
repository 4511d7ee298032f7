"""Ends an episode that is stuck, without blaming it for the time that it spends in queues."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._timeout: asyncio.Timeout | None = None
        self._pauses = 0

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._seconds) as self._timeout:
                yield
        except TimeoutError:
            if self._timeout and self._timeout.expired():
                raise TimeoutError(f"the episode was stuck for rollout.timeout={self._seconds:g} seconds") from None
            raise
        finally:
            self._timeout = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The clock stands inside this block, and starts afresh after it."""
        self._pause(+1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        self._pauses += change
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(None if self._pauses else asyncio.get_running_loop().time() + self._seconds)
