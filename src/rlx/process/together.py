"""Waiting for several things at once."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any

_GRACE_SECONDS = 3.0


async def gather(*coroutines: Awaitable[Any]) -> list[Any]:
    """As asyncio.gather, but an error leaves none of the others running."""
    tasks = [asyncio.ensure_future(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def collective(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """For calls that depend on each other: each one's result or its exception, CancelledError if it was left stuck.

    The first error to arrive is often the echo of another, so the rest get a moment to fail too.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        if tasks and (await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))[1]:
            await asyncio.wait(tasks, timeout=_GRACE_SECONDS)
    finally:
        outcomes = await cancel(tasks)
    return outcomes


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> list[Any]:
    """Returns once all have ended, with the result or exception of each."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    return await asyncio.gather(*tasks, return_exceptions=True)
