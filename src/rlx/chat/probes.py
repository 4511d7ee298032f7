"""Finds out what a chat template can read, by rendering small conversations whose texts are easy to find again."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rlx.chat.adapt import HERMES_EXAMPLE, TemplateCapabilities, adapted
from rlx.chat.formats import REASONING_MARKS, THINK, ReasoningMarks
from rlx.chat.messages import REASONING_FIELDS
from rlx.chat.template import ChatTemplate, Variables
from rlx.errors import UserError
from rlx.records import Message, Tool

QUESTION, REASONING, ANSWER, VALUE, RESULT = "rlxquestion", "rlxreasoning", "rlxanswer", "rlxvalue", "rlxresult"
SYSTEM, TOOL_NAME = "rlxsystem", "rlx_probe"
_PARAMETERS = {
    "text": {"type": "string", "description": "?"},
    "count": {"type": "integer", "description": "?"},
    "items": {"type": "array", "items": {"type": "string"}, "description": "?"},
}
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "?",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["text"]},
    },
}
USER: Message = {"role": "user", "content": QUESTION}
TAG = r"<[^<>\s]+>|\[[^\[\]\s\"{]+\]"  # what the marks of most families look like


def assistant(content: str, *arguments: dict[str, Any], reasoning: str = "") -> Message:
    """Return a plain message with a call of `TOOL` for each of the `arguments`."""
    calls = [
        {"id": f"rlxcall0{number}", "type": "function", "function": {"name": TOOL_NAME, "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {name: value for name, value in optional.items() if value}


def results(message: Message) -> list[Message]:
    return [
        {"role": "tool", "content": f"{RESULT}{number}", "name": TOOL_NAME, "tool_call_id": call["id"]}
        for number, call in enumerate(message["tool_calls"])
    ]


def try_render(
    template: ChatTemplate,
    capabilities: TemplateCapabilities,
    messages: list[Message],
    tools: Sequence[Tool] = (),
    variables: Variables = None,
    *,
    add_generation_prompt: bool = False,
) -> str:
    """Return the rendering, or nothing if the template refuses, which is how it says that it lacks a feature."""
    try:
        return template.render(
            *adapted(messages, tools, capabilities), variables, add_generation_prompt=add_generation_prompt
        )
    except UserError:
        return ""


def part_separator(template: ChatTemplate) -> str:
    """Return the text between a message's parts.

    As under vLLM, it is a line break unless the template joins them itself.
    """
    if not template.exists:
        return "\n"
    parts = [{"type": "text", "text": QUESTION}] * 2
    pieces = try_render(template, TemplateCapabilities(), [{"role": "user", "content": parts}]).split(QUESTION)
    return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else "\n"


def message_capabilities(template: ChatTemplate) -> TemplateCapabilities:
    """Return the template's capabilities that concern text and reasoning."""
    capabilities = TemplateCapabilities()
    exchange = [USER, assistant(ANSWER)]
    if ANSWER not in try_render(template, capabilities, exchange):
        needs_parts = ANSWER in try_render(template, TemplateCapabilities(needs_parts=True), exchange)
        capabilities = TemplateCapabilities(
            needs_parts=needs_parts, shows_answers=needs_parts or not try_render(template, capabilities, exchange)
        )
    system = {"role": "system", "content": SYSTEM}
    is_usable = bool(try_render(template, capabilities, [USER]))  # some templates work only with tools
    has_system = SYSTEM in try_render(template, capabilities, [system, USER]) or not is_usable
    has_later_system = try_render(template, capabilities, [system, system, *exchange, system, USER]).count(SYSTEM) == 3
    needs_text = bool(try_render(template, capabilities, exchange)) and not try_render(
        template, capabilities, [USER, assistant("")]
    )
    capabilities = replace(
        capabilities, has_system=has_system, has_later_system=has_later_system, needs_text=needs_text
    )
    field, shown = _reasoning_field(template, capabilities)
    marks = _marks_around(shown) if field else _marks_in_source(template.source)
    turn = try_render(template, capabilities, [USER, assistant(THINK.prefix + REASONING + THINK.suffix + ANSWER)])
    turn = turn.partition(QUESTION)[2]
    is_shown_once = REASONING in turn and turn.count(THINK.opening) == turn.count(THINK.closing) == 1
    reads_think = marks == THINK and (is_shown_once or not field)
    capabilities = replace(capabilities, marks=marks, reasoning_field=field, reads_think=reads_think)
    return replace(capabilities, marks=_with_answer_header(template, capabilities))


def tool_capabilities(template: ChatTemplate, capabilities: TemplateCapabilities) -> Iterator[TemplateCapabilities]:
    """Yield the ways to show tools that may suit the template, the best first.

    A round trip must tell which one does.
    """
    listing = try_render(template, capabilities, [USER], [TOOL])
    lists_tools = TOOL_NAME in listing
    bare_tool = {"type": "function", "function": {"name": TOOL_NAME}}
    if lists_tools and TOOL_NAME not in try_render(template, capabilities, [USER], [bare_tool]):
        capabilities = replace(capabilities, needs_descriptions=True)
    if not lists_tools:
        capabilities = replace(capabilities, call_example=HERMES_EXAMPLE)
    for arguments_as_json in (False, True):
        native = replace(capabilities, arguments_as_json=arguments_as_json)
        if VALUE in try_render(template, native, [USER, assistant("", {"text": VALUE})], [TOOL]):
            yield _with_call_capabilities(template, native)
    if "<tool_call>" in listing:  # it asks for Hermes's format, and expects calls back as text
        yield replace(capabilities, writes_calls=False)
    if "<tool_call>" in listing or not lists_tools:
        yield replace(capabilities, writes_calls=False, writes_results=False)


def _with_call_capabilities(template: ChatTemplate, capabilities: TemplateCapabilities) -> TemplateCapabilities:
    def shown(message: Message) -> str:
        return try_render(
            template, capabilities, [USER, message, *results(message)], [TOOL], add_generation_prompt=True
        )

    parallel_calls = shown(assistant("", {"text": VALUE}, {"text": VALUE})).count(VALUE) == 2
    before_call = shown(assistant(ANSWER, {"text": VALUE}, reasoning=REASONING)).partition(VALUE)[0]
    names_by_id = TOOL_NAME not in before_call.partition(QUESTION)[2] and "rlxcall" in before_call
    return replace(
        capabilities, parallel_calls=parallel_calls, text_beside_calls=ANSWER in before_call, names_by_id=names_by_id
    )


def _reasoning_field(template: ChatTemplate, capabilities: TemplateCapabilities) -> tuple[str | None, str]:
    """Return the field that the template reads reasoning from, and a rendering that shows it.

    Some show it only with calls.
    """
    turns: list[tuple[Message, list[Tool]]] = [
        (assistant(ANSWER, reasoning=REASONING), []),
        (assistant("", {"text": VALUE}, reasoning=REASONING), [TOOL]),
    ]
    if not template.exists:
        return None, ""
    for message, tools in turns:
        for field in (*REASONING_FIELDS, "tool_plan"):
            for variables in ({}, {"enable_thinking": True}):
                shown = try_render(
                    template, replace(capabilities, reasoning_field=field), [USER, message], tools, variables
                )
                if REASONING in shown:
                    return field, shown
    return None, ""


def _marks_around(shown: str) -> ReasoningMarks:
    """Return the marks that this rendering has around its reasoning: listed ones, or else whatever stands there."""
    before, _, after = shown.partition(QUESTION)[2].partition(REASONING)
    for marks in REASONING_MARKS.values():
        if before.rstrip().endswith(marks.opening) and after.lstrip().startswith(marks.closing):
            return marks
    opening = re.search(rf"(?:{TAG}|[^\s<>\[\]][^\n<>\[\]]*)\s*\Z", before)
    closing = re.match(rf"\s*(?:{TAG})\s*|\s*\S.*?(?={ANSWER})", after, re.DOTALL)
    if not opening or not closing or after.lstrip().startswith(ANSWER):
        return THINK  # which the round trip will refuse
    return ReasoningMarks(opening[0], closing[0])


def _marks_in_source(source: str) -> ReasoningMarks:
    for marks in REASONING_MARKS.values():
        if marks.opening in source or (marks.start_pattern and re.search(marks.start_pattern, source)):
            return marks
    return THINK


def _with_answer_header(template: ChatTemplate, capabilities: TemplateCapabilities) -> ReasoningMarks:
    """Return the marks, with what the template writes between its prompt and an answer added to their markup."""
    marks = capabilities.marks
    prompt = try_render(template, capabilities, [USER], add_generation_prompt=True)
    before_answer = try_render(template, capabilities, [USER, assistant(ANSWER, reasoning=REASONING)]).partition(
        ANSWER
    )[0]
    if capabilities.reasoning_field and REASONING in before_answer:
        header = before_answer.partition(REASONING)[2].partition(marks.closing)[2].strip()
    else:
        before_answer, found, _ = try_render(template, capabilities, [USER, assistant(ANSWER)]).partition(ANSWER)
        if not found or not before_answer.startswith(prompt):
            return marks
        header = before_answer[len(prompt) :].rpartition(marks.closing)[2].strip()
    if not re.match(TAG, header) or header == marks.opening:
        return marks
    return replace(marks, markup=rf"{marks.markup}|\A\s*{re.escape(header)}\s*")
