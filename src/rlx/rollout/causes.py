"""Describes why an episode failed, in text that is safe to show and to save: without secrets, escaped and cut."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rlx.config.secrets import concealed
from rlx.errors import first_line
from rlx.text import printable

_RLX = Path(__file__).parents[1]
_LONGEST_LINE, _MOST_LINES = 500, 80


class UnscoredError(Exception):
    """Every part of the reward said that it does not apply to the answer."""


@dataclass(frozen=True)
class Cause:
    """This is why an episode failed, as text that can cross between processes."""

    summary: str  # one line
    details: str  # the traceback, without the frames of rlx
    kind: str  # the same for failures that need not be shown twice

    @classmethod
    def of(cls, error: BaseException) -> Self:
        details = traceback.TracebackException.from_exception(error)
        where = f"{details.stack[-1].filename}:{details.stack[-1].lineno}" if details.stack else ""
        user_frames = [frame for frame in details.stack if not Path(frame.filename).is_relative_to(_RLX)]
        details.stack = traceback.StackSummary.from_list(user_frames)
        name = type(error).__name__
        return cls(safe_text(f"{name}: {first_line(error)}"), safe_text("".join(details.format())), f"{name} {where}")


class ReportedError(Exception):
    """This is an error in another process, whose class this one may lack."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.summary)
        self.cause = cause

    def __reduce__(self) -> tuple[type[Self], tuple[Cause]]:
        return type(self), (self.cause,)


def cause_of(error: BaseException) -> Cause:
    return error.cause if isinstance(error, ReportedError) else Cause.of(error)


def is_unscored(summary: str) -> bool:
    return summary.startswith(f"{UnscoredError.__name__}:")


def safe_text(text: str) -> str:
    """Secrets go first, since a cut might leave half of one."""
    return printable(concealed(text), _LONGEST_LINE, _MOST_LINES)
