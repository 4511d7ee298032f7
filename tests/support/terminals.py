"""Runs a command on a real pseudo-terminal, and works out what that shows."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
import termios
import time

# Tests that run in the background or under nohup have inherited these signals as ignored.
_AS_CONTROLLING = """import os, signal, sys
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
os.login_tty(0)
os.execvp(sys.argv[1], sys.argv[1:])"""
_PIECE = re.compile(r"\x1b\[[0-9;]*m|\x1b\[[ABJ]|\x1b[D78]|.", re.DOTALL)


class Terminal:
    def __init__(self, *command):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        variables = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _AS_CONTROLLING, *command], stdin=theirs, env=variables | {"TERM": "xterm"}
        )
        os.close(theirs)
        self._received = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    @property
    def raw(self):
        return self._received.decode(errors="replace")

    def read_until(self, text=None, seconds=120):
        """Without a text, until the command has ended."""
        deadline = time.monotonic() + seconds
        while text is None or text not in self.raw:
            assert time.monotonic() < deadline, self.raw
            assert select.select([self._ours], [], [], seconds)[0], self.raw
            try:
                self._received += os.read(self._ours, 2**16)
            except OSError:  # nobody holds the other end
                assert text is None, self.raw
                return

    def type(self, keys):
        os.write(self._ours, keys)

    def hang_up(self):
        with contextlib.suppress(OSError):
            os.close(self._ours)
        self._ours = -1

    def lines(self):
        """As a user would copy them. It fails on any control character that the progress bar does not use."""
        rows, row, column, saved = [[]], 0, 0, None
        for piece in _PIECE.findall(self.raw):
            if piece in ("\n", "\x1bD", "\x1b[B"):
                row += 1
                rows += [[]] * (row == len(rows))
            elif piece == "\x1b[A":
                row -= 1
            elif piece == "\r":
                column = 0
            elif piece == "\x1b7":
                saved = row, column
            elif piece == "\x1b8":
                row, column = saved
            elif piece == "\x1b[J":
                del rows[row][column:], rows[row + 1 :]
            elif len(piece) == 1:
                assert piece.isprintable(), self.raw
                rows[row][column : column + 1] = piece
                column += 1
        return ["".join(letters) for letters in rows]
