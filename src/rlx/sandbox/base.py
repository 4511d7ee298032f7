"""This module defines the interface of a sandbox."""

from dataclasses import dataclass
from typing import Protocol


class SandboxLostError(Exception):
    """The code inside broke its sandbox, as by passing a cap. All its state is gone."""


@dataclass(frozen=True)
class Output:
    """This is what a command or a cell printed, with its exit status."""

    text: str
    status: int | None  # None if the time ran out

    def __str__(self) -> str:
        """Return the text that the model is shown."""
        note = {0: "", None: "[Timed out.]"}.get(self.status, f"[Exit status {self.status}.]")
        lines = [line for line in (self.text.strip("\n"), note) if line]
        return "\n".join(lines) or "[No output.]"


class Sandbox(Protocol):
    """A sandbox runs the model's code. Its files, and the variables of its interpreter, last until it is closed."""

    async def python(self, code: str) -> Output:
        """Run code as a notebook's cell: the value of a last expression is printed."""

    async def close(self) -> None: ...
