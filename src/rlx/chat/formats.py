"""The marks and formats that formats.yaml lists."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml


@dataclass(frozen=True)
class ReasoningMarks:
    """These are the marks around a family's reasoning."""

    prefix: str  # the text before reasoning, with its whitespace
    suffix: str  # and the text after it
    # The rest are regular expressions.
    start_pattern: str = ""  # where a block begins; by default at the prefix, and only at the start of a reply
    end_pattern: str = ""  # where it ends; by default at the suffix
    markup: str = "(?!)"  # what else the family writes around the parts of a reply
    channel_patterns: tuple[str, str] | None = None  # what opens a channel other than the answer's, and what opens that

    @property
    def opening(self) -> str:
        """The opening mark is the prefix without its whitespace."""
        return self.prefix.strip()

    @property
    def closing(self) -> str:
        """The closing mark is the suffix without its whitespace."""
        return self.suffix.strip()

    @cached_property
    def block(self) -> re.Pattern[str]:
        """Return a block of reasoning, closed or not. The reasoning itself is the first group."""
        start = self.start_pattern or rf"\A\s*{re.escape(self.opening)}"
        end = self.end_pattern or re.escape(self.closing)
        return re.compile(rf"(?:{start})(.*?)(?:{end}|\Z)", re.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    """A call format says how a family writes a tool call. All but `body_reader` and `quote` are regular expressions."""

    open: str  # with a group `name`, unless the body holds the name
    close: str
    body_reader: str  # the name of the function in arguments.py that reads what lies between those two
    # For the reader `tags`: one argument, with groups `key` and `value`, and `string` if it states its own type.
    tag: str = ""
    quote: str = ""  # for the reader `gemma`: the mark on both sides of a string
    markup: str = "(?!)"  # what stands around all calls of a reply


_LISTED = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))

REASONING_MARKS = {name: ReasoningMarks(**keys) for name, keys in _LISTED["reasoning"].items()}
THINK = REASONING_MARKS["think"]
CALL_FORMATS = {name: CallFormat(**keys) for name, keys in _LISTED["calls"].items()}
COMMON_CALL_FORMATS = [CALL_FORMATS[name] for name in _LISTED["common_calls"]]
CALL_END_TOKENS: list[str] = _LISTED["call_end_tokens"]
NEXT_TURN_TOKENS: list[str] = _LISTED["next_turn_tokens"]
