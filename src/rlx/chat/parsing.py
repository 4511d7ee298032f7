"""Reads reasoning and tool calls out of a model's text."""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlx.chat.arguments import Call, CallBody, read_calls, within_limits
from rlx.chat.formats import COMMON_CALL_FORMATS, THINK, CallFormat, ReasoningMarks
from rlx.chat.reasoning import after_reasoning, split_reasoning, split_think, without_markup
from rlx.records import Tool

# Given text without reasoning and the tools on offer, it returns the text without its calls, and the calls.
CallReader = Callable[[str, Sequence[Tool]], tuple[str, list[Call]]]

_CLOSINGS_TO_TRY = 16  # for a body in JSON, whose strings may hold the closing mark


@dataclass(frozen=True)
class ParsedReply:
    """This is a reply, split into its parts. `rlx.Reply` has fields of the same names."""

    content: str
    reasoning: str
    answer: str
    calls: list[Call]


def parse_reply(text: str, tools: Sequence[Tool], marks: ReasoningMarks, readers: Sequence[CallReader]) -> ParsedReply:
    """Splits a reply into its parts. A malformed call stays text, and a call inside the reasoning is only a thought."""
    think_block = split_think(text, marks)[0]
    reasoning, rest = split_reasoning(text, marks)
    if think_block and not think_block.lstrip().startswith(THINK.opening):
        remainder, calls = _read_calls(text, tools, readers)
        if calls and THINK.closing not in remainder:  # it stood in an argument, so there is no reasoning
            think_block, reasoning, rest = "", "", text
    has_block = rest != text
    rest, calls = _read_calls(rest, tools, readers)
    rest = without_markup(rest, marks)
    rest = rest.rstrip() if calls else rest
    answer = after_reasoning(rest) if has_block else rest
    return ParsedReply(think_block + rest if think_block else answer, without_markup(reasoning, marks), answer, calls)


def _read_calls(text: str, tools: Sequence[Tool], readers: Sequence[CallReader]) -> tuple[str, list[Call]]:
    """Return the text without its calls, and the calls, as found by the first reader that finds any."""
    if not tools:
        return text, []
    for reader in readers:
        remainder, calls = reader(text, tools)
        if calls:
            return remainder, calls
    return text, []


def format_reader(call_format: CallFormat) -> CallReader:
    """Reads calls in a format that formats.yaml lists, or that was derived from a template."""
    return partial(_read_format, call_format)


def _read_format(call_format: CallFormat, text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
    closings = [match.span() for match in re.finditer(call_format.close, text)]
    tries = _CLOSINGS_TO_TRY if "json" in call_format.body_reader else 1
    remainder = []
    calls: list[Call] = []
    position = 0
    for opening in re.finditer(call_format.open, text):
        if opening.start() < position:  # inside the call before
            continue
        first = bisect.bisect_left(closings, (opening.end(), 0))
        name = opening.groupdict().get("name", "")
        for body_end, end in closings[first : first + tries]:
            if found := read_calls(CallBody(text[opening.end() : body_end], name, call_format, tools)):
                remainder.append(text[position : opening.start()])
                calls += found
                position = end
                break
    return re.sub(call_format.markup, "", "".join([*remainder, text[position:]])), calls


def tokenizer_reader(tokenizer: Any) -> CallReader:
    """Reads calls with transformers' response parser, as the tokenizer's own `response_template` says."""

    def read(text: str, tools: Sequence[Tool]) -> tuple[str, list[Call]]:
        try:
            message = within_limits(tokenizer.parse_response(text, prefix="", tools=list(tools)))
            functions = [call.get("function", call) for call in message.get("tool_calls", ())]
            calls = [(function["name"], function.get("arguments", {})) for function in functions]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):  # how it meets a malformed call
            return text, []
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls):
            return text, []
        return message.get("content") or "", calls

    return read


COMMON_READERS = list(map(format_reader, COMMON_CALL_FORMATS))
