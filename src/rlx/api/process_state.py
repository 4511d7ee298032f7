"""A run changes settings of its whole process. A Python call puts them back, however it ends."""

import asyncio
import gc
import logging
import os
import random
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from rlx.config.secrets import Secrets, exempt_from_concealing
from rlx.errors import UserError
from rlx.process.calls import without_running_loop

_in_call = threading.Lock()


@contextmanager
def restored() -> Iterator[None]:
    """Restore Python's own settings after the block. Within it, a notebook's event loop is hidden."""
    if threading.current_thread() is not threading.main_thread():
        raise UserError(
            "rlx.train and rlx.evaluate need the main thread, which alone gets the signals on which a run saves "
            "itself. Call them there, or in a process of their own."
        )
    if not _in_call.acquire(blocking=False):
        raise UserError("A run cannot start another, as from a callback. Call rlx.train or rlx.evaluate after it.")
    with ExitStack() as undo:
        undo.callback(_in_call.release)
        undo.callback(_restore_variables, dict(os.environ))
        undo.callback(Secrets.active().activate)
        undo.callback(exempt_from_concealing, "")
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        undo.callback(_restore_streams, sys.stdout, sys.stderr)
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        undo.callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())

        logger = logging.getLogger("rlx")
        undo.callback(setattr, logger, "handlers", logger.handlers)
        undo.callback(setattr, logger, "propagate", logger.propagate)
        undo.callback(logger.setLevel, logger.level)

        # The run needs the main thread for its own loop. The caller's loop waits meanwhile, as for any plain call.
        undo.enter_context(without_running_loop())
        undo.callback(asyncio.set_event_loop_policy, asyncio.get_event_loop_policy())
        asyncio.set_event_loop_policy(asyncio.DefaultEventLoopPolicy())
        yield


@contextmanager
def libraries_restored() -> Iterator[None]:
    """Restore the settings of torch and transformers after the block, and free the memory of the run."""
    from transformers.utils import logging as transformers_logging

    from rlx.models.device import torch_settings_restored

    with ExitStack() as undo:
        undo.enter_context(torch_settings_restored())
        if transformers_logging.is_progress_bar_enabled():
            undo.callback(transformers_logging.enable_progress_bar)
        undo.callback(gc.collect)
        try:
            yield
        except BaseException as error:  # a notebook keeps the last exception, whose frames hold the models
            _clear_frames(error)
            raise


def _clear_frames(error: BaseException | None) -> None:
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _restore_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _restore_streams(*streams: object) -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream:
            stream.flush()
    sys.stdout, sys.stderr = streams
