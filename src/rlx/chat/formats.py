"""The marks and formats that formats.yaml lists."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml


@dataclass(frozen=True)
class ReasoningMarks:
    """These are the marks around a family's reasoning. `before` and `after` are text, the rest regular expressions."""

    before: str
    after: str
    open: str = ""  # where a block begins; by default only at the start of a reply
    close: str = ""  # where it ends; by default at `after`
    markup: str = "(?!)"  # what else the family writes around the parts of a reply
    final: tuple[str, str] | None = None  # for families with channels: what opens any of them, and the answer's

    @property
    def opening(self) -> str:
        return self.before.strip()

    @property
    def closing(self) -> str:
        return self.after.strip()

    @cached_property
    def block(self) -> re.Pattern[str]:
        """Return a block of reasoning, closed or not. The reasoning itself is the first group."""
        start, end = self.open or rf"\A\s*{re.escape(self.opening)}", self.close or re.escape(self.closing)
        return re.compile(rf"(?:{start})(.*?)(?:{end}|\Z)", re.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    """A call format says how a family writes a tool call. All but `body` and `quote` are regular expressions."""

    open: str  # with a group `name`, unless the body holds the name
    close: str
    body: str  # the name of its reader in arguments.py
    tag: str = ""  # for `tags`: one argument, with groups `key` and `value`, and `string` if it states its own type
    quote: str = ""  # for `gemma`: the mark on both sides of a string
    markup: str = "(?!)"  # what stands around all calls of a reply


_LISTED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))

REASONING_MARKS = {name: ReasoningMarks(**keys) for name, keys in _LISTED["reasoning"].items()}
THINK = REASONING_MARKS["think"]
CALL_FORMATS = {name: CallFormat(**keys) for name, keys in _LISTED["calls"].items()}
COMMON_CALL_FORMATS = [CALL_FORMATS[name] for name in _LISTED["common_calls"]]
CALL_END_TOKENS: list[str] = _LISTED["call_end_tokens"]
NEXT_TURN_TOKENS: list[str] = _LISTED["next_turn_tokens"]
