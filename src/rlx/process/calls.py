"""Calls a function that may never return, such as the user's, or a wait on a peer. The event loop stays free."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Callable
from typing import Any


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A plain function gets a thread of its own, which a cancelled caller simply leaves."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    # Not asyncio.to_thread: there, a call that never returns would fill the pool and keep the process alive.
    outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except (StopIteration, SystemExit, KeyboardInterrupt) as error:  # asyncio cannot carry or would obey these
            failure = RuntimeError(f"the function raised {error!r}")
            failure.__cause__ = error
            outcome.set_exception(failure)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    result = await asyncio.wrap_future(outcome)
    return await result if inspect.isawaitable(result) else result
