"""Reshapes plain messages and tools into what one chat template reads."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlx.chat.formats import THINK, ReasoningMarks
from rlx.chat.messages import functions_of, with_inline_reasoning
from rlx.chat.reasoning import reasoning_and_answer
from rlx.records import Message, Tool

HERMES_EXAMPLE = '<tool_call>{"name": NAME, "arguments": {...}}</tool_call>'


@dataclass(frozen=True)
class TemplateCapabilities:
    """These capabilities say what a chat template can read. Messages are reshaped only where one is not the default."""

    needs_parts: bool = False  # it reads content only as a list of parts
    shows_answers: bool = True  # if not, it only makes prompts, and an answer follows its prompt as it is
    has_system: bool = True  # if not, the system message goes before the user's first
    has_later_system: bool = True  # if not, those at the start are joined, and later ones become the user's
    needs_text: bool = False  # it refuses an empty answer, which a model may well give
    marks: ReasoningMarks = THINK
    reasoning_field: str | None = "reasoning_content"  # without one, reasoning goes into the content
    reads_think: bool = True  # it takes a `<think>` block in the content for the reasoning
    needs_descriptions: bool = False  # it fails on a tool without a description or parameters
    call_example: str = ""  # if it does not list tools, rlx does, and shows this as the way to call one
    writes_calls: bool = True  # if not, calls go into the content, in Hermes's format
    writes_results: bool = True  # if not, they become the user's messages
    arguments_as_json: bool = False  # it reads the arguments of a call as text
    names_by_id: bool = False  # it writes a call's id and no name, so the id must hold the name, as Kimi's do
    parallel_calls: bool = True  # if not, each call becomes a message of its own
    text_beside_calls: bool = True  # if not, such text joins the reasoning


def adapted(
    messages: list[Message], tools: Sequence[Tool], capabilities: TemplateCapabilities
) -> tuple[list[Message], list[Tool]]:
    """Return the messages and the tools to give to the template."""
    messages = [
        _assistant(message, capabilities) if message["role"] == "assistant" else message
        for message in one_call_at_a_time(messages, capabilities)
    ]
    if capabilities.names_by_id:
        messages = _with_names_in_ids(messages)
    if not capabilities.writes_results:
        messages = _with_results_from_user(messages)
    if tools and capabilities.call_example:
        messages, tools = _with_tool_guide(messages, tools, capabilities), []
    if not capabilities.has_system or not capabilities.has_later_system:
        messages = _with_system_text_where_it_is_shown(messages, capabilities)
    if capabilities.needs_descriptions:
        tools = list(map(_with_description, tools))
    if capabilities.needs_parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return messages, list(tools)


def one_call_at_a_time(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Return the messages for a template that may lack parallel calls.

    Each call is then a message, followed by its result.
    """
    if capabilities.parallel_calls:
        return messages
    separate = []
    index = 0
    while index < len(messages):
        message = messages[index]
        calls = message.get("tool_calls", ())
        index += 1
        if len(calls) < 2:
            separate.append(message)
            continue
        results = list(itertools.takewhile(lambda result: result["role"] == "tool", messages[index:]))
        index += len(results)
        call_indices = {call["id"]: call_index for call_index, call in enumerate(calls)}
        if len(call_indices) == len(calls) and all(result.get("tool_call_id") in call_indices for result in results):
            results.sort(key=lambda result: call_indices[result["tool_call_id"]])
        for call_index, call in enumerate(calls):
            separate += [message | {"tool_calls": [call]}, *results[call_index : call_index + 1]]
            message = {name: value for name, value in message.items() if name != "reasoning_content"} | {"content": ""}
        separate += results[len(calls) :]
    return separate


def hermes_call(function: dict[str, Any]) -> str:
    return f"<tool_call>{_json(function)}</tool_call>"


def _assistant(message: Message, capabilities: TemplateCapabilities) -> Message:
    shown = _with_reasoning_where_it_is_read(message, capabilities)
    if "tool_calls" not in message:
        return shown | {"content": " "} if capabilities.needs_text and not shown["content"] else shown
    if not capabilities.writes_calls:
        text = shown["content"] + ("\n" if shown["content"][-1:].strip() else "")
        content = text + "\n".join(map(hermes_call, functions_of(message)))
        return {name: value for name, value in shown.items() if name != "tool_calls"} | {"content": content}
    if capabilities.arguments_as_json:
        calls = [
            call | {"function": call["function"] | {"arguments": _json(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
        return shown | {"tool_calls": calls}
    return shown


def _with_reasoning_where_it_is_read(message: Message, capabilities: TemplateCapabilities) -> Message:
    reasoning, answer = reasoning_and_answer(message, capabilities.marks)
    if "tool_calls" in message and not capabilities.text_beside_calls:
        # Without a field for it, reasoning would be dropped or put after the calls, as text is.
        joined = "\n\n".join(part.strip() for part in (reasoning, answer) if part.strip())
        reasoning, answer = (joined, "") if capabilities.reasoning_field else ("", answer)
    elif "reasoning_content" not in message and capabilities.reads_think:
        is_still_open = reasoning and THINK.closing not in message["content"]
        if not (is_still_open and capabilities.reasoning_field):
            return message
    apart = {name: value for name, value in message.items() if name != "reasoning_content"} | {"content": answer}
    if not reasoning:
        return apart
    if capabilities.reasoning_field:
        return apart | {capabilities.reasoning_field: reasoning}
    return with_inline_reasoning(apart | {"reasoning_content": reasoning}, capabilities.marks)


def _with_names_in_ids(messages: list[Message]) -> list[Message]:
    shown = []
    numbers = itertools.count()
    new_ids: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            named = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
            new_ids = {call["id"]: new["id"] for call, new in zip(calls, named, strict=True)}
            shown.append(message | {"tool_calls": named})
        elif message.get("tool_call_id") in new_ids:
            shown.append(message | {"tool_call_id": new_ids[message["tool_call_id"]]})
        else:
            shown.append(message)
    return shown


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    shown: list[Message] = []
    for role, in_a_row in itertools.groupby(messages, key=lambda message: message["role"]):
        if role == "tool":  # as one message, since templates expect the roles to alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in in_a_row)
            shown.append({"role": "user", "content": "\n".join(results)})
        else:
            shown += in_a_row
    return shown


def _with_tool_guide(
    messages: list[Message], tools: Sequence[Tool], capabilities: TemplateCapabilities
) -> list[Message]:
    guide = "\n".join(
        [
            "You can call these tools:",
            *(_json(tool["function"]) for tool in tools),
            f"To call one, write {capabilities.call_example} and wait for its result.",
        ]
    )
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *others]
    return [{"role": "system", "content": guide}, *messages]


def _with_system_text_where_it_is_shown(messages: list[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """System text that the template would drop or refuse becomes part of a message that it shows."""
    opening = (
        list(itertools.takewhile(lambda message: message["role"] == "system", messages))
        if capabilities.has_system
        else []
    )
    shown = [_joined("system", opening)] if len(opening) > 1 else list(opening)
    for is_prompt, group in itertools.groupby(
        messages[len(opening) :], lambda each: each["role"] in ("system", "user")
    ):
        in_a_row = list(group)
        has_system_text = is_prompt and any(message["role"] == "system" for message in in_a_row)
        shown += [_joined("user", in_a_row)] if has_system_text else in_a_row
    return shown


def _joined(role: str, messages: list[Message]) -> Message:
    return {"role": role, "content": "\n\n".join(message["content"] for message in messages)}


def _with_description(tool: Tool) -> Tool:
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    function = tool["function"]
    return tool | {"function": function | {name: value for name, value in missing.items() if not function.get(name)}}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
