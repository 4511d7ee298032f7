"""A live bar that leaves all other output as it is, whichever process prints it.

rich's own live display would print that output anew, wrapped and read as markup. This bar stands on the line below the
cursor, and whoever begins a line erases it.
"""

import contextlib
import os
import sys
import threading

from rich import progress
from rich.console import Console

from rlx import terminal

_REFRESH_SECONDS = 0.2
_MAKE_ROOM = "\x1bD\x1b[A"  # down, which scrolls at the screen's end, and up again in the same column
_SAVE_CURSOR, _TO_NEXT_LINE, _RESTORE_CURSOR = "\x1b7", "\x1b[B\r", "\x1b8"


class ProgressBar:
    """This is a live progress bar, which a thread draws. It shows nothing unless the output is a terminal."""

    def __init__(self, done: int, total: int) -> None:
        self._console = Console()
        self._progress = progress.Progress(
            progress.SpinnerColumn(),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
        )
        self._task = self._progress.add_task("", total=total, completed=done)
        self._closing = threading.Event()
        self._drawing = threading.Thread(target=self._keep_drawing, daemon=True)
        if sys.stdout.isatty() and not self._console.is_dumb_terminal:
            terminal.guard_output()
            terminal.expect_bar(True)
            self._drawing.start()

    def update(self, done: int, description: str) -> None:
        self._progress.update(self._task, completed=done, description=description)

    def close(self) -> None:
        self._closing.set()
        if self._drawing.is_alive():
            self._drawing.join()
        terminal.expect_bar(False)

    def _keep_drawing(self) -> None:
        with contextlib.suppress(OSError):  # the terminal has gone
            self._draw()
            while not self._closing.wait(_REFRESH_SECONDS):
                self._draw()
            os.write(sys.stdout.fileno(), terminal.ERASE_BELOW.encode())

    def _draw(self) -> None:
        with self._console.capture() as captured:
            self._console.print(self._progress.get_renderable(), width=self._console.width - 1)
        bar = captured.get().partition("\n")[0]
        text = f"{_MAKE_ROOM}{_SAVE_CURSOR}{_TO_NEXT_LINE}{bar}{terminal.ERASE_BELOW}{_RESTORE_CURSOR}"
        os.write(sys.stdout.fileno(), text.encode(self._console.encoding, "replace"))  # one write, which nothing splits
