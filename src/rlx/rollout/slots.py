"""A limit on the episodes in progress that comes from outside the recipe, such as the limit on open files."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager

log = logging.getLogger(__name__)


class Slots:
    """Slots are a semaphore for episodes. Those beyond `count` wait, and the first that must wait logs `warning`."""

    def __init__(self, count: int, warning: str) -> None:
        self._free = asyncio.Semaphore(count)
        self._warning = warning
        self._has_warned = False

    async def acquire(self, waiting: Callable[[], AbstractContextManager[None]]) -> None:
        """Takes a slot. `waiting` stops the episode's clock. The wait ends, since each holder has a time limit."""
        if self._free.locked() and not self._has_warned:
            self._has_warned = True
            log.warning("%s", self._warning)
        with waiting():
            await self._free.acquire()

    @asynccontextmanager
    async def held(self, waiting: Callable[[], AbstractContextManager[None]]) -> AsyncIterator[None]:
        await self.acquire(waiting)
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        self._free.release()
