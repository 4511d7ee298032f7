"""A server that an environment starts, and that cannot outlive the run."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

_GUARDIAN = Path(__file__).parents[1] / "guardian.py"


class Service:
    """A service is a server process that writes to a log file. It runs under a guardian, which ends it with the run."""

    def __init__(self, name: str, process: asyncio.subprocess.Process, log: Path) -> None:
        self.name = name
        self._process = process
        self._log = log

    @classmethod
    async def start(
        cls, name: str, command: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path
    ) -> Self:
        with log.open("ab") as output:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", str(_GUARDIAN), *command),
                stdin=asyncio.subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=variables,
                start_new_session=True,  # Ctrl-C is for the run, which stops its services in order
            )
        return cls(name, process, log)

    async def ended(self) -> str:
        """Waits for the end, and describes it."""
        status = await self._process.wait()
        return f"{self.name} ended with status {status}. {self.log_tail()}"

    def log_tail(self) -> str:
        lines = self._log.read_text(errors="replace").splitlines()[-12:]
        return "\n  ".join([f"The end of {self._log}:", *lines])

    async def stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        await self._process.wait()  # the guardian kills what does not stop by itself
