"""What a sandbox is."""

from dataclasses import dataclass
from typing import Protocol


class SandboxLostError(Exception):
    """The code inside broke its sandbox, as by passing a cap. All its state is gone."""


@dataclass(frozen=True)
class Output:
    text: str
    status: int | None  # None if the time ran out

    def __str__(self) -> str:
        """As the model is shown it."""
        note = {0: "", None: "[Timed out.]"}.get(self.status, f"[Exit status {self.status}.]")
        return "\n".join(filter(None, [self.text.strip("\n"), note])) or "[No output.]"


class Sandbox(Protocol):
    """Its files, and the variables of its interpreter, last until it is closed."""

    async def python(self, code: str) -> Output:
        """Run code as a notebook's cell: the value of a last expression is printed."""

    async def close(self) -> None: ...
