"""Brings messages and tools, as clients write them, into one plain form."""

import json
from typing import Any

from rlx.chat.arguments import TOO_DEEP, within_limits
from rlx.chat.formats import THINK, ReasoningMarks
from rlx.chat.reasoning import reasoning_and_answer
from rlx.records import Message, Tool

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def plain_message(message: Message, part_separator: str) -> Message:
    """Return the message with text as its content, reasoning as `reasoning_content`, and the arguments of calls as
    objects.
    """
    role, content = message["role"], message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("A message holds something other than text. rlx trains on text only.")
        content = part_separator.join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"A message's content must be text, not {type(content).__name__}.")
    plain = {"role": "system" if role == "developer" else role, "content": content}
    if reasoning := next((message[name] for name in REASONING_FIELDS if message.get(name)), None):
        plain["reasoning_content"] = str(reasoning)
    plain |= {name: message[name] for name in ("name", "tool_call_id") if message.get(name)}
    if message.get("tool_calls"):
        plain["tool_calls"] = [_plain_call(call) for call in message["tool_calls"]]
    return plain


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    try:
        arguments = within_limits(json.loads(arguments, strict=False) if isinstance(arguments, str) else arguments)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    return {
        "id": call.get("id", ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def plain_tool(tool: Tool) -> Tool:
    function = tool.get("function") or {name: value for name, value in tool.items() if name != "type"}
    if not isinstance(function.get("name"), str):
        raise ValueError('A tool has no name. Write it as {"type": "function", "function": {"name": ...}}.')
    return {"type": "function", "function": function}


def functions_of(message: Message) -> list[dict[str, Any]]:
    """Return the name and the arguments of each call in a plain message."""
    return [call["function"] for call in message.get("tool_calls", ())]


def with_inline_reasoning(message: Message, marks: ReasoningMarks = THINK) -> Message:
    """Return the plain message with its `reasoning_content` at the start of its content."""
    if "reasoning_content" not in message:
        return message
    inline = {name: value for name, value in message.items() if name != "reasoning_content"}
    return inline | {"content": marks.prefix + message["reasoning_content"].strip() + marks.suffix + message["content"]}


def says_the_same(first: Message, second: Message, marks: ReasoningMarks) -> bool:
    """Return whether two plain messages differ only as an honest client's echo may: in spacing, ids and the order of
    keys.
    """

    def essence(message: Message) -> Any:
        return [part.strip() for part in reasoning_and_answer(message, marks)], functions_of(message)

    return first["role"] == second["role"] and essence(first) == essence(second)
