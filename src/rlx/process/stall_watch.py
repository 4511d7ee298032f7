"""Decides when a process that the run waits for has stalled. A child process and a Ray actor are judged alike."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

from rlx.process import progress
from rlx.process.messages import CREATE

_START_SECONDS = 3600.0  # a first start may download a large model
_BEATS_IN_A_STALL = 20
_LONGEST_BEAT_SECONDS = 30.0


@dataclass(frozen=True)
class Vitals:
    """Vitals are what is known of another process just now."""

    methods: frozenset[str] = frozenset()  # of the calls in progress
    activity: object = None  # which changes whenever it gets something done
    silent_seconds: float = 0.0  # since its last sign of life


def beat_seconds(stall_timeout: float) -> float:
    """Return how often to look at a process. A driver watches hundreds, so it looks no more often than it must."""
    return min(max(stall_timeout / _BEATS_IN_A_STALL, progress.BEAT_SECONDS), _LONGEST_BEAT_SECONDS)


async def wait_for_stall(
    stall_timeout: float,
    vitals: Callable[[], Vitals],
    excused: Callable[[], Collection[str]],
    is_stopped: Callable[[], bool],
) -> str:
    """Return once the process has stalled, with the end of a sentence that says how."""

    def activity() -> object:
        now = vitals()
        if now.methods <= set(excused()):
            return object()  # it never equals the last value, so the wait starts afresh
        progress.tick()  # whoever waits for this process need not judge it too
        return now.activity

    def is_frozen() -> bool:
        return vitals().silent_seconds > stall_timeout / 2

    def limit() -> float:
        """A process that is only blocked gets longer, since it may be waiting for a frozen one."""
        seconds = stall_timeout if is_frozen() else 1.5 * stall_timeout
        is_starting = not vitals().methods.isdisjoint((CREATE, "start"))
        return max(seconds, _START_SECONDS) if is_starting and not is_stopped() else seconds

    await progress.stall(limit, activity, beat_seconds(stall_timeout))
    methods = ", ".join(sorted(vitals().methods))
    state = "it gave no sign of life" if is_frozen() else "it was alive but blocked, as when it waits for another"
    return f"stalled: the run waited {limit():g} s (cluster.stall_timeout) for its {methods}, and {state}."


def has_stopped_process(pid: int) -> bool:
    """Return whether a signal has stopped this process, or one that it started. Loading a model looks much the same."""
    import psutil  # which an engine's virtualenv need not have

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return any(each.status() == psutil.STATUS_STOPPED for each in [process, *process.children(recursive=True)])
    return False
