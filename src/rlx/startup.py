"""Makes Ctrl-C quiet from the start of `python -m rlx...`. That is why it imports next to nothing."""

import os
import signal
import sys

INTERRUPTED_STATUS = 128 + signal.SIGINT


def prepare_command() -> None:
    """Sets up signals and output for `python -m rlx...`. A program that merely imports rlx is left as it is."""
    if sys.argv[:1] != ["-m"]:  # which Python puts there while it looks for the module
        return
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    if module.partition(".")[0] != "rlx":
        return
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_at_once)

    from rlx import terminal

    terminal.guard_output()
    terminal.escape_uncaught_errors()
    terminal.expect_bar(module == "rlx.process")  # a worker shares its parent's terminal


def allow_cleanup() -> None:
    """The imports are over, and Ctrl-C raises KeyboardInterrupt again."""
    if signal.getsignal(signal.SIGINT) is _exit_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_at_once(*_: object) -> None:
    """Nothing needs cleaning up yet, and an import may swallow an exception or turn it into another."""
    os._exit(INTERRUPTED_STATUS)
