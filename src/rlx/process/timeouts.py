"""Time limits that do not blame others for the time in which this process was itself held up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_BEATS = 10


class Countdown:
    """A countdown expires a timeout after ten timers in a row, so a blocked event loop costs at most a tenth of it."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self._timeout = timeout
        self._beat_seconds = seconds / _BEATS
        self._next_beat: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        self.stop()
        self._beat(_BEATS)

    def stop(self) -> None:
        if self._next_beat:
            self._next_beat.cancel()

    def expired(self) -> bool:
        return self._timeout.expired()

    def _beat(self, left: int) -> None:
        loop = asyncio.get_running_loop()
        if left:
            self._next_beat = loop.call_later(self._beat_seconds, self._beat, left - 1)
        else:
            self._timeout.reschedule(loop.time())


@asynccontextmanager
async def fair_timeout(seconds: float) -> AsyncIterator[Countdown]:
    """Raises TimeoutError as asyncio.timeout does, but goes by a `Countdown` and not by the clock."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(timeout, seconds)
        countdown.restart()
        try:
            yield countdown
        finally:
            countdown.stop()
