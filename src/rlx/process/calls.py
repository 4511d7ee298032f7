"""Calls a function that may never return, such as the user's, or a wait on a peer. The event loop stays free."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio  # every engine's virtualenv has it too, through FastAPI or huggingface_hub


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread, which a cancelled caller leaves behind."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)

    def run() -> Any:
        try:
            return function(*args, **kwargs)
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # asyncio cannot carry or would obey these
            raise RuntimeError(f"the function raised {error!r}") from error

    # Under asyncio.to_thread, a call that never returns would keep the process alive. Each call brings its own limiter,
    # since the default one would let only 40 run at once.
    result = await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return await result if inspect.isawaitable(result) else result


@contextmanager
def without_running_loop() -> Iterator[None]:
    """Code in the block sees no running event loop, as in a plain script, so that it may run one of its own."""
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
