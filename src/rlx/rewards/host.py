"""Runs the user's reward functions in a separate process, where one may block, spin, fork or exit without harm."""

import asyncio
import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from rlx.process import forks
from rlx.process.calls import call, without_running_loop
from rlx.process.subprocesses import end_with_this_process
from rlx.process.user_modules import Source, import_from, imported_sources
from rlx.records import Reward, Row
from rlx.rewards import calling
from rlx.rollout.causes import Cause
from rlx.rollout.scores import checked_reward

_JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)  # a scheduler sends them to the whole job, while the run has to save


@dataclass
class CallResult:
    """This is the result of one call of a reward function, as it is sent back to the driver."""

    rewards: list[Reward | None] = field(default_factory=list)
    failure: Cause | None = None
    needs_main_thread: bool = False  # it tried to handle a signal, so its result in a thread cannot be trusted
    sources: dict[str, Source] = field(default_factory=dict)  # of the user's modules that were first imported here


class FunctionHost:
    """This is the object in a reward process, which loads the functions and answers the driver's calls."""

    def __init__(
        self, loaders: Mapping[str, Callable[[], Any]], search_path: Sequence[str], sources: Mapping[str, Source]
    ) -> None:
        self._pid = os.getpid()
        self._until_exit = ExitStack()
        atexit.register(self._until_exit.close)  # any later, the modules that it needs may be gone
        self._until_exit.callback(_flush_open_files)
        # What get_event_loop() gives a plain function, which could not run the loop that answers calls.
        asyncio.set_event_loop(self._until_exit.enter_context(closing(asyncio.new_event_loop())))
        self._known_modules = set(sources)
        self._module_count = 0
        self._thread = threading.local()
        self._let_children_be_ended()
        self._watch_for_signal_handlers()
        sys.path[:] = search_path
        import_from(sources)
        self._functions = {function_id: self._on_main_thread(load) for function_id, load in loaders.items()}

    def ping(self) -> None:
        pass

    async def score_in_thread(self, function_id: str, completion: str, row: Row) -> CallResult:
        """An async function runs on the event loop instead."""
        result = CallResult()

        def in_thread() -> Any:
            self._thread.result = result
            return self._run(self._functions[function_id], completion, row)

        async def score() -> list[Reward | None]:
            return [checked_reward(await call(in_thread))]

        return await self._fill(result, score())

    async def score(self, function_id: str, completion: str, row: Row) -> CallResult:
        scoring = calling.score_one(self._on_main_thread, self._functions[function_id], completion, row)
        return await self._fill(CallResult(), scoring)

    async def score_batch(self, function_id: str, arguments: dict[str, Any]) -> CallResult:
        scoring = calling.score_batch(self._on_main_thread, self._functions[function_id], arguments)
        return await self._fill(CallResult(), scoring)

    async def _fill(self, result: CallResult, scoring: Awaitable[list[Reward | None]]) -> CallResult:
        try:
            result.rewards = await scoring
        except BaseException as error:  # sys.exit too
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            result.failure = Cause.of(error)
        self._end_if_forked()
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            result.sources = imported_sources(self._known_modules)
            self._known_modules.update(result.sources)
        return result

    def _on_main_thread(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with without_running_loop():
            return self._run(function, *args, **kwargs)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            self._end_if_forked()

    def _end_if_forked(self) -> None:
        """A forked child that returns from the function must not go on to answer calls."""
        if os.getpid() != self._pid:
            os._exit(0)

    def _let_children_be_ended(self) -> None:
        """Children would inherit that a signal is ignored, but not that it is handled by doing nothing."""
        for number in _JOB_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        self._until_exit.enter_context(forks.handling(_JOB_SIGNALS, lambda *_: None))
        pipe = end_with_this_process().stdin
        assert pipe is not None
        self._until_exit.enter_context(forks.not_inherited(pipe.fileno()))

    def _watch_for_signal_handlers(self) -> None:
        """Time limits by signal raise in a thread, and many graders turn any exception into a reward of 0."""
        set_handler = signal.signal

        def watched(number: Any, handler: Any) -> Any:
            if result := getattr(self._thread, "result", None):
                result.needs_main_thread = True
            return set_handler(number, handler)

        signal.signal = watched  # type: ignore[assignment]


def _flush_open_files() -> None:
    """Python's last garbage collection may close a file before the buffer above it, which loses what that holds."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(ValueError):  # it is closed or detached
                file.flush()
