"""The event loop of Python calls. It outlives each, since an async client of the user's stays bound to its first."""

import asyncio
import atexit
import functools
from concurrent.futures import ThreadPoolExecutor


class _LastingLoop(asyncio.SelectorEventLoop):
    """At the end of a run its tasks are cancelled and its threads ended, but this loop stays open for the next."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = self._new_threads()
        atexit.register(super().close)

    def close(self) -> None:
        """This leaves the loop open."""

    async def shutdown_asyncgens(self) -> None:
        """This leaves them too, since a client may keep one."""

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        threads, self._threads = self._threads, self._new_threads()
        threads.shutdown(wait=False)

    def _new_threads(self) -> ThreadPoolExecutor:
        threads = ThreadPoolExecutor(thread_name_prefix="asyncio")
        self.set_default_executor(threads)
        return threads


@functools.cache
def lasting_loop() -> asyncio.AbstractEventLoop:
    return _LastingLoop()
