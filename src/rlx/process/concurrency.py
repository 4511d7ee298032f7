"""Waiting for several things at once."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

from rlx.errors import RunError

_GRACE_SECONDS = 3.0
_LONG_GRACE_SECONDS = 30.0  # for news of a death, which a GPU or a lost node delays


async def gather(*coroutines: Awaitable[Any]) -> list[Any]:
    """Works as asyncio.gather does, but an error leaves none of the others running.

    Unlike asyncio.TaskGroup, it raises that error itself and no ExceptionGroup.
    """
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def gather_outcomes(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Awaits calls that depend on each other. Gives each one's result or exception, CancelledError if it was stuck.

    The first error to arrive is often the echo of another, so the rest get a moment to fail too.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        if tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        if not all(task.done() for task in tasks):
            explained = any(task.done() and isinstance(task.exception(), RunError | OSError) for task in tasks)
            await asyncio.wait(tasks, timeout=_GRACE_SECONDS if explained else _LONG_GRACE_SECONDS)
    finally:
        outcomes = await cancel(tasks)
    return outcomes


async def finish_despite_cancellation(work: Awaitable[None]) -> None:
    """Await work that must not be left half done. A cancellation takes effect once it has ended."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> list[Any]:
    """Returns once all have ended, with the result or exception of each."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)
