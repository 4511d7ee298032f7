"""Brings messages and tools, as clients write them, into the one form that chat templates read."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from rlx.records import Message, Tool
from rlx.rollout.tool_calls import TOO_DEEP, split_reasoning, within_limits


def plain_message(message: Message, part_separator: str) -> Message:
    """Text as the content, with any reasoning inside it, and the arguments of calls as objects."""
    role, content = message["role"], message.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("A message holds something other than text. rlx trains on text only.")
        content = part_separator.join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"A message's content must be text, not {type(content).__name__}.")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        content = f"<think>\n{str(reasoning).strip()}\n</think>\n\n{content}"
    plain = {"role": "system" if role == "developer" else role, "content": content}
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


def says_the_same(first: Message, second: Message) -> bool:
    """Whether two plain messages differ only as an honest client's echo may: in spacing, ids and the order of keys."""

    def essence(message: Message) -> Any:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message["role"], [part.strip() for part in split_reasoning(message["content"])], calls

    return essence(first) == essence(second)


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Tool], has_system: bool) -> list[Message]:
    """For a template that knows no tools: the tools, the calls and their results as text, in Hermes's format."""
    spelled: list[Message] = []
    for role, in_a_row in itertools.groupby(messages, key=lambda message: message["role"]):
        if role == "tool":  # as one message, since templates expect the roles to alternate
            results = (f"<tool_response>{message['content']}</tool_response>" for message in in_a_row)
            spelled.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in in_a_row:
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
            spelled.append({"role": role, "content": "\n".join(filter(None, [message["content"], *calls]))})
    if not tools:
        return spelled
    guide = "\n".join(
        [
            "You can call these tools:",
            *(_json(tool["function"]) for tool in tools),
            'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call> and wait for its result.',
        ]
    )
    if spelled[0]["role"] == "system":
        spelled[0]["content"] += f"\n\n{guide}"
    elif has_system:
        spelled.insert(0, {"role": "system", "content": guide})
    else:
        spelled[0]["content"] = f"{guide}\n\n{spelled[0]['content']}"
    return spelled


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
