"""Measures an engine's idle time in its own process, which is the only one that sees all of its requests."""

import time
from collections.abc import Callable
from typing import Any

from rlx.records import Completion, Request


class TimedEngine:
    """This builds an engine, passes every call on to it, and counts the time in which it has no request."""

    def __init__(self, factory: Callable[..., Any], **arguments: Any) -> None:
        self._engine = factory(**arguments)
        self._requests = 0
        self._busy_seconds = 0.0  # up to `_changed`
        self._changed = time.monotonic()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    async def generate(self, request: Request) -> Completion:
        self._add_requests(1)
        try:
            return await self._engine.generate(request)
        finally:
            self._add_requests(-1)

    def take_busy_seconds(self) -> float:
        """Return the time in which it had a request, since this was last called."""
        self._add_requests(0)
        seconds, self._busy_seconds = self._busy_seconds, 0.0
        return seconds

    def _add_requests(self, count: int) -> None:
        now = time.monotonic()
        if self._requests:
            self._busy_seconds += now - self._changed
        self._requests += count
        self._changed = now
