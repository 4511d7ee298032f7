"""Ends an episode that is stuck, without blaming it for the time that it spends in queues."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from rlx.process.timeouts import Countdown, fair_timeout


class Watchdog:
    """A watchdog is one episode's `rollout.timeout`. Its clock stands while the episode waits in a queue."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._countdown: Countdown | None = None
        self._pauses = 0

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        try:
            async with fair_timeout(self._seconds) as self._countdown:
                yield
        except TimeoutError:
            if self._countdown and self._countdown.expired():
                raise TimeoutError(f"the episode was stuck for rollout.timeout={self._seconds:g} seconds") from None
            raise
        finally:
            self._countdown = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The clock stands inside this block, and starts afresh after it."""
        self._pauses += 1
        if self._countdown:
            self._countdown.stop()
        try:
            yield
        finally:
            self._pauses -= 1
            if self._countdown and not self._pauses and not self._countdown.expired():
                self._countdown.restart()
