"""Runs a command, and leaves nothing of it behind once it ends or the guardian's standard input closes.

A pipe closes however its owner dies, so this holds under SIGKILL too. `Service` starts this file as a script.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 5


def main(command: list[str]) -> int:
    if sys.platform == "linux":  # orphans then become our children instead of escaping
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # a scheduler's warning; the command inherits this
    is_sigterm_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [])  # as in a Slurm job
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while child.poll() is None and not select.select([0], [], [], 0.1)[0]:
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        polite = [] if is_sigterm_blocked else [signal.SIGTERM]
        for number in (*polite, signal.SIGKILL, signal.SIGKILL):  # twice, for what was forked during the first
            descendants = psutil.Process(os.getpid()).children(recursive=True)
            for process in descendants:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            psutil.wait_procs(descendants, _GRACE_SECONDS)
    status = child.returncode or 0
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
