"""When a run must stop early: on a signal, on Ctrl-C, and in time to save before its deadline."""

import asyncio
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from rlx.errors import Interrupted
from rlx.process import forks
from rlx.terminal import say

T = TypeVar("T")
Handler = Callable[[int, FrameType | None], Any] | signal.Handlers

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2)  # the last is a scheduler's warning
_MAX_MARGIN = 300.0


class Stopper:
    """The stopper cancels a run's long waits when a signal comes, or when only the time to save is left."""

    def __init__(self, started: float, time_limit: float | None, second_interrupt: Handler = signal.SIG_DFL) -> None:
        """`second_interrupt` handles a Ctrl-C that comes while the run saves. By default, that ends the process."""
        self._second_interrupt = second_interrupt
        self._started = started
        self._time_limit = time_limit
        self.signal: int | None = None
        self._signalled = asyncio.Event()
        self._callbacks: list[Callable[[], None]] = []
        self._longest = {"update": 0.0, "save": 0.0}

    @contextmanager
    def listening(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()

        def on_signal(number: int, _: object) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, self._second_interrupt)  # safe at any moment, since every write is atomic
            loop.call_soon_threadsafe(announce)

        def announce() -> None:
            self._signalled.set()
            for callback in self._callbacks:
                callback()
            say("\nSaving and stopping. Ctrl-C now stops at once, without saving.", error=True)

        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        # Not the loop's own handlers, which code that blocks the loop would disable along with Ctrl-C.
        with forks.handling(_SIGNALS if under_nohup else (*_SIGNALS, signal.SIGHUP), on_signal):
            yield

    def call_on_signal(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def note_duration(self, work: str, seconds: float) -> None:
        """An "update" or a "save" took so long. Neither can be interrupted, so the deadline leaves time for both."""
        self._longest[work] = max(self._longest[work], seconds)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of the work, or cancel it and raise Interrupted."""
        task, signalled = asyncio.create_task(work), asyncio.create_task(self._signalled.wait())
        try:
            if self.signal is None and (left := self._time_left()) != 0:
                await asyncio.wait([task, signalled], timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            raise Interrupted(self.signal)
        finally:
            signalled.cancel()
            task.cancel()
            await asyncio.wait([task])

    def _time_left(self) -> float | None:
        if self._time_limit is None:
            return None
        margin = min(self._time_limit / 10, _MAX_MARGIN)  # stands in for what has not been measured yet
        reserve = margin + 1.5 * sum(self._longest.values())
        return max(0.0, self._started + self._time_limit - reserve - time.monotonic())
