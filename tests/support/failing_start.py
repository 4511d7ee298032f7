"""An engine that fails while it starts. It imports no torch, so that it starts at once."""

import os
import signal
from pathlib import Path

from rlx.errors import UserError


class FailingAtItsStart:
    """Each start takes the next line of this file, which says how it ends."""

    def __init__(self, script):
        self._ending, *later = Path(script).read_text().splitlines()
        Path(script).write_text("\n".join(later))
        if self._ending == "dies in its constructor":
            os.kill(os.getpid(), signal.SIGKILL)

    def start(self):
        if self._ending == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if self._ending == "raises":
            raise UserError("no such option")
        return "capabilities"

    def close(self):
        pass
