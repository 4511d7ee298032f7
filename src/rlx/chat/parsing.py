"""Reads reasoning and tool calls out of a model's text, with transformers' response parser."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlx.chat.arguments import Body, Call, read_calls, within_limits
from rlx.chat.formats import COMMON_CALL_FORMATS, CallFormat, ReasoningMarks
from rlx.chat.reasoning import split_reasoning, split_think, without_markup
from rlx.records import Tool

# Given text without reasoning and the tools on offer, it returns the text without its calls, and the calls.
CallReader = Callable[[str, Sequence[Tool]], tuple[str, list[Call]]]


@dataclass(frozen=True)
class Parsed:
    """The parts of a reply. `rlx.Reply` has fields of the same names."""

    content: str
    reasoning: str
    answer: str
    calls: list[Call]


def parse_reply(text: str, tools: Sequence[Tool], marks: ReasoningMarks, readers: Sequence[CallReader]) -> Parsed:
    """The first reader to find calls decides. A malformed call stays text, and one in the reasoning is a thought."""
    think_block = split_think(text, marks)[0]
    reasoning, rest = split_reasoning(text, marks)
    has_block, calls = rest != text, list[Call]()
    for reader in readers if tools else ():
        remainder, calls = reader(rest, tools)
        if calls:
            rest = remainder
            break
    rest = without_markup(rest, marks)
    rest = rest.rstrip() if calls else rest
    answer = rest.lstrip() if has_block else rest
    return Parsed(think_block + rest if think_block else answer, without_markup(reasoning, marks), answer, calls)


def format_reader(call_format: CallFormat) -> CallReader:
    # The lookahead passes over a call that never closes, and keeps the whole text of one that turns out malformed.
    whole = rf"(?=(?P<whole>(?:{call_format.open.replace('(?P<name>', '(?:')}).*?(?:{call_format.close})))"
    has_name = "(?P<name>" in call_format.open
    call = {
        "open_pattern": f"{whole}(?:{call_format.open})",
        "close_pattern": call_format.close,
        "content_args": {"strip": False},
        "transform": {"whole": "{whole}", "name": "{name}" if has_name else "", "body": "{content}"},
    }
    fields = {"call": call, "text": {"content_args": {"strip": False}}}
    return partial(_read_format, call_format, {"start_anchor_pattern": r"\A", "fields": fields})


def _read_format(
    call_format: CallFormat, response_template: dict[str, Any], text: str, tools: Sequence[Tool]
) -> tuple[str, list[Call]]:
    from transformers.utils.chat_parsing import ResponseParser

    if not re.search(call_format.open, text):
        return text, []
    parser = ResponseParser(response_template, prefix="")
    remainder, calls = [], []
    for event in [*parser.feed(text), *parser.finalize()[1]]:
        if event["type"] != "region_close":
            continue
        if event["field"] == "text":
            remainder.append(re.sub(call_format.markup, "", event["value"]))
        elif found := read_calls(Body(event["value"]["body"], event["value"]["name"], call_format, tools)):
            calls += found
        else:
            remainder.append(event["value"]["whole"])
    return "".join(remainder), calls


def tokenizer_reader(tokenizer: Any) -> CallReader:
    """Reads calls as the tokenizer's own `response_template` says."""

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
