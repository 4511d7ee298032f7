"""Calls a reward function that `rlx.train` was given, in the caller's own process.

A copy in another process would not share its variables with the user's other code. As in TRL, a plain function runs on
the main thread, one call at a time, so it needs no locks and may set time limits by signal.
"""

import asyncio
import copy
import inspect
import signal
from collections.abc import Callable
from typing import Any

from rlx.process import forks, progress
from rlx.process.calls import without_running_loop
from rlx.process.timeouts import fair_timeout
from rlx.rewards.calling import score_batch, score_one
from rlx.rewards.host import CallResult
from rlx.rollout.causes import Cause

_METHODS: dict[str, Callable[..., Any]] = {"score": score_one, "score_batch": score_batch}


class _OutOfTime(BaseException):
    """Many graders turn any Exception into a reward of 0."""


class InDriverCalls:
    """This stands in for the pool of a function's processes, and answers the same calls."""

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function = function
        self._timeout = timeout

    async def call(self, method: str, function_id: str, *args: Any) -> CallResult:
        """Raises TimeoutError."""
        await asyncio.sleep(0)  # between the calls of a step, a stop and the engines' answers get their turn
        score = _METHODS[method]
        try:
            async with fair_timeout(self._timeout):  # for an async function
                try:
                    # A function that changes its row must not change the task.
                    return CallResult(await score(self._run, self._function, *copy.deepcopy(args)))
                except (Exception, SystemExit) as error:
                    return CallResult(failure=Cause.of(error))
        except _OutOfTime:
            raise TimeoutError from None
        finally:
            progress.tick()

    async def close(self) -> None:
        """There is no process to end."""

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return function(*args, **kwargs)
        is_late = False

        def on_alarm(*_: object) -> None:
            nonlocal is_late
            is_late = True
            raise _OutOfTime

        with forks.handling([signal.SIGALRM], on_alarm), without_running_loop():
            callers_timer = signal.setitimer(signal.ITIMER_REAL, self._timeout, self._timeout)
            try:
                result = function(*args, **kwargs)
            finally:
                signal.setitimer(signal.ITIMER_REAL, *callers_timer)
        if is_late:  # a bare `except` has caught it
            raise _OutOfTime
        return result
