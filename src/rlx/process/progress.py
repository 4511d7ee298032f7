"""A count of the work that this process has got done. A stall is a wait during which it stands still."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rlx.process.concurrency import cancel

T = TypeVar("T")

BEAT_SECONDS = 0.5

_count = 0


def tick() -> None:
    global _count
    _count += 1


def count() -> int:
    return _count


async def stall(
    stall_timeout: Callable[[], float], activity: Callable[[], object] = count, beat_seconds: float = BEAT_SECONDS
) -> None:
    """Returns once `activity` has stayed the same for `stall_timeout` seconds.

    It counts beats and not the clock, so that time in which this process was itself held up is blamed on nobody.
    """
    last_activity = activity()
    stalled_seconds = 0.0
    while stalled_seconds < stall_timeout():
        await asyncio.sleep(beat_seconds)
        current_activity = activity()
        stalled_seconds = stalled_seconds + beat_seconds if current_activity == last_activity else 0.0
        last_activity = current_activity


async def unless_stalled(work: Awaitable[T], seconds: float, report: Callable[[], Exception]) -> T:
    """Awaits the work. If it stalls, this raises the error from `report`, made before the work is cancelled."""
    task = asyncio.ensure_future(work)
    watch = asyncio.create_task(stall(lambda: seconds))
    try:
        await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise report()
    finally:
        await cancel([task, watch])
