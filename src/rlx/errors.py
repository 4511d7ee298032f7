"""The ways a run ends early with a message instead of a traceback."""

import difflib
import errno
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlx.startup import INTERRUPTED_STATUS, allow_cleanup
from rlx.terminal import say


class RunError(Exception):
    """The run cannot go on. The message names the cause and the remedy."""

    exit_status = 1


class UserError(RunError):
    """This is an error whose cause lies in the config, the data or the user's code."""

    exit_status = 2


class BeforeUpdateError(UserError):
    """The user's code failed in a step that had not changed any weights yet, so the steps before it can be saved."""


class BroadcastError(RunError):
    """A broadcast of weights broke off, and the process that says so can take part in another."""


class RankLostError(RunError):
    """A training rank has died or stalled, and its part of the weights with it. The last checkpoint has them."""


class BulkLostError(RankLostError):
    """Arrays in Ray's object store are out of reach. The run makes them again by going back to its last checkpoint."""


class DeviceMemoryError(UserError):
    """An allocation failed on the device, which may be the CPU. Whoever can go on with less memory catches this."""

    # A policy adds what it was working on.
    tokens = 0  # in its largest micro-batch so far
    divisible = False  # whether the micro-batch that failed can be split


class RetryFromCheckpoint(RankLostError):
    """Ranks ran out of memory in the middle of a collective pass. They start again, with smaller micro-batches."""


class ToolError(Exception):
    """Raise this in a tool to show the model the message, as the call's result. Any other error fails the episode."""


class Skip(Exception):
    """Raise this in `Env.play` to pass over the task, with all of its episodes. The message goes into the ledger."""


class Interrupted(Exception):
    """The run stopped early and can be resumed."""

    def __init__(self, signal: int | None) -> None:
        super().__init__(signal)
        self.signal = signal  # None at the deadline


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn a RunError into its message and exit status. Anything else is a bug, and keeps its traceback."""
    try:
        allow_cleanup()
        yield
    except (Exception, KeyboardInterrupt) as error:
        if _is_from_ctrl_c(error):  # before training has begun; after that, Ctrl-C saves first
            raise SystemExit(INTERRUPTED_STATUS) from None
        if not isinstance(error, RunError):
            raise
        say(f"error: {error}", error=True)
        raise SystemExit(error.exit_status) from None


def _is_from_ctrl_c(error: BaseException | None) -> bool:
    """A library that is interrupted while it is imported may raise an error of its own."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """An exception from code outside rlx becomes a UserError that says where it was raised."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<")
        user_frames = [frame for frame in frames if not frame.filename.startswith(libraries)]
        if not user_frames:
            raise
        where = f"{user_frames[-1].filename}, line {user_frames[-1].lineno}"
        raise UserError(f"{what} raised {type(error).__name__}: {first_line(error)} ({where})") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the known names, or lists them if none is near."""
    known = list(known)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}." if known else ""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def failed_write(error: BaseException) -> Exception:
    """Return the error to raise for a library's failed write. It is a full disk only if the library says so."""
    if isinstance(error, OSError):
        return error
    if code := re.search(r"\(os error (\d+)\)", str(error)):  # how Rust, and so safetensors, reports an errno
        cause = OSError(int(code[1]), os.strerror(int(code[1])))
        if is_disk_full(cause):
            return cause
    return RunError(f"A file could not be written: {first_line(error)}\nCheck that its disk is writable and has room.")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
