"""Builds chat messages from the blocks and items of the dialects that have them."""

import base64
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rlx.records import Message, Tool

_PACKED = "rlx0"  # which is base64 too, as clients expect of the field


def assistant_message(reasoning: Iterable[str], text: Iterable[str], calls: list[dict[str, Any]]) -> Message:
    """Return one message of these pieces.

    Nothing goes between them, because a prefill and its continuation are one text.
    """
    optional = {"reasoning_content": "".join(reasoning), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(text)} | {name: value for name, value in optional.items() if value}


def chat_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    optional = {"description": description, "parameters": parameters}
    return {"type": "function", "function": {"name": name} | {key: value for key, value in optional.items() if value}}


def for_any_template(messages: list[Message]) -> list[Message]:
    """Return the conversation in the shape that chat templates expect: one system message, and roles that alternate.

    A later system message becomes the user's, since templates refuse it or leave it out.
    """
    start = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    later = [message | {"role": "user"} if message["role"] == "system" else message for message in messages[start:]]
    shaped: list[Message] = []
    for role, in_a_row in itertools.groupby([*messages[:start], *later], key=lambda message: message["role"]):
        if role == "assistant":
            shaped += in_a_row
        elif role == "tool":
            shaped += _paired(in_a_row, shaped[-1].get("tool_calls", ()) if shaped else ())
        else:
            shaped.append({"role": role, "content": "\n\n".join(message["content"] for message in in_a_row)})
    return shaped


def _paired(results: Iterable[Message], calls: Sequence[dict[str, Any]]) -> list[Message]:
    """Return the results in the order of their calls, and with their tools' names. Few templates pair the two by id."""
    order = {call["id"]: index for index, call in enumerate(calls)}
    names = {call["id"]: {"name": call["function"]["name"]} for call in calls}
    in_order = sorted(results, key=lambda result: order.get(result["tool_call_id"], len(order)))
    return [result | names.get(result["tool_call_id"], {}) for result in in_order]


def pack_reasoning(reasoning: str) -> str:
    """Return the reasoning for the opaque field in which a client carries it to its next request.

    It is only encoded.
    """
    return _PACKED + base64.b64encode(reasoning.encode(errors="replace")).decode()


def unpack_reasoning(packed: str) -> str | None:
    """Return the reasoning in such a field, or None if another service wrote it."""
    try:
        return base64.b64decode(packed[len(_PACKED) :], validate=True).decode() if packed.startswith(_PACKED) else None
    except ValueError:
        return None
