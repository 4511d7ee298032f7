"""Chooses how to show tools to a template and how to read calls, by writing a conversation and parsing it back."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlx.chat import probes
from rlx.chat.adapt import HERMES_EXAMPLE, TemplateCapabilities, one_call_at_a_time
from rlx.chat.endings import find_endings
from rlx.chat.formats import CALL_FORMATS, CallFormat
from rlx.chat.messages import functions_of
from rlx.chat.parsing import COMMON_READERS, CallReader, format_reader, parse_reply, tokenizer_reader
from rlx.chat.reasoning import split_reasoning
from rlx.chat.template import ChatTemplate
from rlx.chat.tokenizer import ModelTokenizer
from rlx.chat.turns import TemplateInput, TurnWriter
from rlx.errors import UserError, first_line
from rlx.records import Message

_CALLS = probes.assistant("", {"text": "a b", "count": 12, "items": ["c", "d"]}, {"text": "12"})


@dataclass(frozen=True)
class ToolSetup:
    """A tool setup says how tools are shown to a template, and how calls are read."""

    writer: TurnWriter
    readers: list[CallReader]
    problem: str | None = None  # why tools cannot be used


def choose(tokenizer: ModelTokenizer, template: ChatTemplate) -> ToolSetup:
    """Return the first way that makes the round trip. If none does, the first that was tried, with its problem."""
    message_capabilities = probes.message_capabilities(template)
    failed = []
    for capabilities in probes.tool_capabilities(template, message_capabilities):
        writer = TurnWriter(template, capabilities, find_endings(tokenizer, template, capabilities))
        try:
            readers = _readers_of(writer, tokenizer)
        except UserError as error:
            failed.append(ToolSetup(writer, COMMON_READERS, first_line(error)))
            continue
        if capabilities.writes_calls and capabilities.call_example == HERMES_EXAMPLE:
            writer = TurnWriter(template, _with_native_call_example(writer), writer.endings)
        return ToolSetup(writer, [*readers, *COMMON_READERS])
    writer = TurnWriter(template, message_capabilities, find_endings(tokenizer, template, message_capabilities))
    return failed[0] if failed else ToolSetup(writer, COMMON_READERS, _why_calls_are_not_shown(writer))


def _why_calls_are_not_shown(writer: TurnWriter) -> str:
    try:
        writer.render(TemplateInput([probes.USER, _CALLS], [probes.TOOL]), add_generation_prompt=False)
    except UserError as error:
        return first_line(error)
    return "It lists tools, but leaves calls out of the history."


def reasoning_problem(writer: TurnWriter) -> str | None:
    """Return why the reasoning that the template writes cannot be told from its answer."""
    context = TemplateInput([probes.USER])
    message = probes.assistant(probes.ANSWER, reasoning=probes.REASONING)
    shown = probes.try_render(writer.template, writer.capabilities, [probes.USER, message])
    if probes.ANSWER not in shown:
        return None  # it shows no earlier answers, so it says nothing about reasoning
    text = _written(writer, context, message)
    parsed = parse_reply(text, (), writer.marks, ())
    is_unmarked = probes.REASONING in shown and writer.marks.closing not in shown
    if is_unmarked or (parsed.reasoning, parsed.answer.strip()) != (probes.REASONING, probes.ANSWER):
        return f"It writes reasoning and an answer as {shown.partition(probes.QUESTION)[2]!r:.200}."
    return None


def _written(writer: TurnWriter, context: TemplateInput, message: Message) -> str:
    text = writer.write(context, writer.prompt(context), message).text
    return text.rstrip().removesuffix(writer.endings.before_end_token)


def _readers_of(writer: TurnWriter, tokenizer: ModelTokenizer) -> list[CallReader]:
    """Return the readers that get back the calls that the writer writes. Raises UserError if there is none."""
    messages = one_call_at_a_time([probes.USER, _CALLS, *probes.results(_CALLS)], writer.capabilities)
    prompt = writer.prompt(TemplateInput(messages, [probes.TOOL])).text
    if not all(result["content"] in prompt for result in probes.results(_CALLS)):
        raise UserError("It leaves the results of calls out.")
    start = len(writer.prompt(TemplateInput(messages[:1], [probes.TOOL])).history)
    if probes.RESULT in prompt[start : writer.find(prompt, start, messages[1]).end]:
        raise UserError("It writes nothing at which a model could stop between its calls and their results.")
    turns = [
        (_written(writer, TemplateInput(messages[:index], [probes.TOOL]), message), functions_of(message))
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]

    def gets_calls_back(reader: CallReader) -> bool:
        parsed = [(parse_reply(text, [probes.TOOL], writer.marks, [reader]), functions) for text, functions in turns]
        return all(
            not reply.answer.strip() and reply.calls == [(each["name"], each["arguments"]) for each in functions]
            for reply, functions in parsed
        )

    # transformers' parser comes second, since one malformed call makes it lose the good ones too.
    candidates = itertools.chain(map(format_reader, CALL_FORMATS.values()), _derived_readers(writer))
    readers = list(itertools.islice(filter(gets_calls_back, candidates), 1))
    if getattr(tokenizer.pretrained, "response_template", None):
        readers += filter(gets_calls_back, [tokenizer_reader(tokenizer.pretrained)])
    if not readers:
        raise UserError(f"It writes calls in a format that rlx cannot read: {turns[0][0]!r:.200}.")
    return readers


def _one_call(writer: TurnWriter, message: Message) -> str:
    return split_reasoning(_written(writer, TemplateInput([probes.USER], [probes.TOOL]), message), writer.marks)[
        1
    ].strip()


def _derived_readers(writer: TurnWriter) -> Iterator[CallReader]:
    """Readers for a family that is not listed and writes JSON. Its marks are whatever stands around that."""
    arguments = {"text": probes.VALUE}
    text = _one_call(writer, probes.assistant("", arguments))
    for bracket in re.finditer(r"[\[{]", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
        except ValueError:
            continue
        before, after = text[: bracket.start()], text[end:]
        head, name, between = before.rpartition(probes.TOOL_NAME) if value == arguments else (before, "", "")
        # The mark of one call is the last tag before it, and the first after it. Others stand around all calls.
        opening = [tag.start() for tag in re.finditer(probes.TAG, head)]
        closing = re.search(probes.TAG, after)
        for start in [*reversed(opening), 0]:
            stop = closing.end() if closing else len(after)
            open_pattern = _with_any_spacing(head[start:]) + (
                rf"\s*(?P<name>[\w.-]+)\s*{_with_any_spacing(between)}" if name else ""
            )
            close_pattern = _with_any_spacing(after[:stop]) or rf"(?={_with_any_spacing(head[start:])})|\Z"
            around_all = [_with_any_spacing(mark) for mark in (head[:start], after[stop:]) if mark.strip()]
            markup = "|".join(around_all) or "(?!)"
            if head[start:].strip():
                body = "json_arguments" if name else "json_calls"
                yield format_reader(CallFormat(open_pattern, close_pattern, body, markup=markup))
        return


def _with_any_spacing(text: str) -> str:
    """Return a pattern for this text, with any spacing."""
    return r"\s*".join(map(re.escape, text.split()))


def _with_native_call_example(writer: TurnWriter) -> TemplateCapabilities:
    """Return the capabilities with an example call in the template's own format, for one that lists no tools."""
    example = _one_call(writer, probes.assistant("", {"ARGUMENT": "VALUE"}))
    return replace(writer.capabilities, call_example=example.replace(probes.TOOL_NAME, "NAME"))
