"""Keeps what belongs to this process from the children that a user's code forks, as `multiprocessing` does."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

_undo_in_child: list[Callable[[], object]] = []
_forking = threading.local()


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle these signals in this process alone, so that `terminate` still ends a child."""
    earlier = {number: signal.signal(number, handler) for number in numbers}

    def restore() -> None:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)

    try:
        with _undone_in_children(restore):
            yield
    finally:
        restore()


@contextmanager
def not_inherited(descriptor: int) -> Iterator[None]:
    """A child gets /dev/null in the place of this file, so that it cannot keep a lock or a pipe alive."""
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123, SIM117
        with _undone_in_children(partial(os.dup2, nothing.fileno(), descriptor)):
            yield


@contextmanager
def _undone_in_children(undo: Callable[[], object]) -> Iterator[None]:
    _undo_in_child.append(undo)
    try:
        yield
    finally:
        if undo in _undo_in_child:  # a child has already emptied the list
            _undo_in_child.remove(undo)


def _hold_signals() -> None:
    """A signal that reached the child before its handlers are restored would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    while _undo_in_child:
        _undo_in_child.pop()()
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_start_child)
