"""The standard streams of rlx's processes."""

import errno
import io
import logging
import os
import stat
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, TextIO

from rlx.text import printable

ERASE_BELOW = "\x1b[J"


class _Output(io.FileIO):
    """This is a standard stream that outlives its reader: Ctrl-C also ends a `tee`, and the run still has to save."""

    under_bar = False  # whether a progress bar may stand on the line below the cursor

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._is_terminal = stat.S_ISCHR(os.fstat(descriptor).st_mode)  # isatty is false once it has hung up
        self._at_line_start = True

    def write(self, data: Any) -> int:
        if not (data := bytes(data)):
            return 0
        erase = ERASE_BELOW.encode() if self.under_bar and self._at_line_start and self.isatty() else b""
        self._at_line_start = data.endswith(b"\n")
        try:
            written = super().write(erase + data)  # as one, or the bar could be drawn in between
            return written and max(written - len(erase), 0)  # None from a full pipe that does not block
        except OSError as error:
            if error.errno != errno.EPIPE and not (self._is_terminal and error.errno == errno.EIO):
                raise
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.fileno())
        return len(data)


class _PrintableFormatter(logging.Formatter):
    """This formatter escapes control characters, and shortens very long records."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def say(text: str, *, error: bool = False) -> None:
    """Prints text that may hold anything."""
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def guard_output() -> None:
    """From now on, printing survives a closed pipe or terminal. Streams that someone has replaced are left alone."""
    if sys.stdout and sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout)
    if sys.stderr and sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr)


def expect_bar(is_expected: bool) -> None:
    """While a progress bar may be shown, each line that this process prints first erases it."""
    _Output.under_bar = is_expected


def escape_uncaught_errors(conceal: Callable[[str], str] = str) -> None:
    """Escapes tracebacks, and what a worker or a library logs, since those may quote anyone's text too."""

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        if not issubclass(kind, KeyboardInterrupt):
            say(conceal("".join(traceback.format_exception(error)).rstrip()), error=True)

    sys.excepthook = show
    if logging.lastResort:
        logging.lastResort.setFormatter(_PrintableFormatter())


def _guarded(stream: Any) -> TextIO:
    stream.flush()
    output = _Output(stream.fileno())
    return io.TextIOWrapper(
        output if stream.write_through else io.BufferedWriter(output),
        stream.encoding,
        errors="backslashreplace",  # a model may say what the locale cannot print
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )
