"""Conversations as OpenAI, ShareGPT, LlamaFactory and hh-rlhf write them, brought into OpenAI's form."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from rlx.data.media import TEXT_ONLY, refuse_media
from rlx.data.tools import read_call, split_calls, unread_in_call
from rlx.data.values import is_empty, structured
from rlx.errors import suggest
from rlx.records import Message

_CALL = "function_call"
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "tool_response", "ipython"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], _CALL),
}
_KEYS = {"from": "role", "value": "content", "loss_weight": "weight", "thinking": "reasoning_content"}
_READ_KEYS = {"role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content", "reasoning", "weight"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_MESSAGE_KEY = re.compile(r"""["'](role|content|from|value)["']\s*:""")


def written_messages(cell: Any) -> list[Any] | None:
    """Return the messages in a cell, as they are written.

    It is None if it holds text, which may well be JSON of another kind.
    """
    if isinstance(cell, list | dict):
        return cell if isinstance(cell, list) else [cell]
    value = structured(cell)
    if isinstance(value, list) and value and _is_message(value[0]):
        return value
    if _is_message(value) and str(value.get("role", value.get("from"))).casefold() in _ROLES:
        return [value]
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        keys = set(_MESSAGE_KEY.findall(value))
        if keys >= {"role", "content"} or keys >= {"from", "value"}:
            raise ValueError("a cell looks like a list of messages, but is not valid JSON. Write it with json.dumps.")
    return None


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.casefold() for key in value}
    return ("role" in keys and bool(keys & {"content", "tool_calls"})) or keys >= {"from", "value"}


def transcript(cell: Any) -> list[Message] | None:
    """Return the messages in hh-rlhf's text, where each turn begins with a blank line and "Human:" or "Assistant:"."""
    if not isinstance(cell, str) or not cell.lstrip().startswith("Human:"):
        return None
    pieces = _SPEAKER.split(cell)[1:]
    messages: list[Message] = []
    for speaker, text in zip(pieces[::2], pieces[1::2], strict=True):
        role = _ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:  # templates expect the roles to alternate
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{text.strip()}".strip()
        else:
            messages.append({"role": role, "content": text.strip()})
    return messages if len(messages) > 1 else None


def text_of(value: Any) -> str | None:
    """Return the text of a cell that holds text or a number."""
    if isinstance(value, str):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    return None


class MessageReader:
    """A message reader brings the messages of one cell into OpenAI's form. Faults are raised as ValueError."""

    def __init__(self, left_out: list[str], part_separator: Callable[[], str]) -> None:
        """The fields that nothing reads are added to `left_out`."""
        self._left_out, self._part_separator = left_out, part_separator
        self._calls = 0  # so far in this cell, so that the two sides of a pair get the same ids
        self._unanswered: list[dict[str, Any]] = []

    def read(self, written: list[Any], column: str) -> list[Message]:
        messages: list[Message] = []
        for entry in written:
            message = self._message(structured(entry), column)
            if message["role"] == _CALL:
                message["role"] = "assistant"
                if messages and messages[-1]["role"] == "assistant":  # some layouts give each call a turn of its own
                    message = _joined(messages.pop(), message)
            messages.append(message)
        return messages

    def _message(self, entry: Any, column: str) -> Message:
        message = self._fields(entry, column)
        role = message["role"]
        calls = self._written_calls(message)
        content = message.get("content")
        if content is None and "refusal" in message:
            content = message.pop("refusal")
        if isinstance(content, dict | list) and _is_data(content, role):
            content = json.dumps(content, ensure_ascii=False)
        elif isinstance(content, dict | list):
            content = self._from_parts(content if isinstance(content, list) else [content], message, calls, column)
        if (text := text_of(content)) is None and not (calls and is_empty(content)):
            raise ValueError(f"a message in '{column}' has no text as its content. Add that, or remove the row.")
        message["content"] = text or ""
        if role == _CALL and not calls:
            message["content"], calls = split_calls(message["content"])
        if calls and role not in ("assistant", _CALL):
            raise ValueError(f"a message of the {role} in '{column}' calls a tool. Only the assistant's may.")
        self._link_calls_and_results(message, calls)
        self._check_weight(message, column)
        unread = [name for name, value in message.items() if name not in _READ_KEYS and not is_empty(value)]
        unread += [f"tool_calls.*.{name}" for call in calls for name in unread_in_call(call)]
        self._left_out += [f"{column}.*.{name}" for name in unread]
        return message

    def _fields(self, entry: Any, column: str) -> Message:
        """Return the message with OpenAI's names for its keys and its role, and without nulls."""
        message: Message = {}
        for key, value in entry.items() if isinstance(entry, dict) else ():
            name = _KEYS.get(key.casefold(), key.casefold())
            if value is not None:
                is_known = name in _READ_KEYS and name not in message and (name == key or name not in _present(entry))
                message[name if is_known else key] = value
        if "0" in message and "role" not in message:
            raise ValueError(f"'{column}' holds a whole column, as pandas writes by default. Use orient='records'.")
        if not isinstance(role := message.get("role"), str):
            raise ValueError(f'a message in \'{column}\' has no role. Write each as {{"role": ..., "content": ...}}.')
        if (known := _ROLES.get(role.strip().casefold())) is None:
            hint = suggest(role.casefold(), ["system", "user", "assistant", "tool"])
            raise ValueError(f"a message in '{column}' has the role {role!r:.40}, which no model knows. {hint}")
        refuse_media(message)
        return message | {"role": known}

    def _written_calls(self, message: Message) -> list[Any]:
        calls: list[Any] = []
        for key in ("tool_calls", "function_call"):  # the second is OpenAI's older form
            if not is_empty(value := structured(message.pop(key, None))):
                calls += value if isinstance(value, list) else [value]
        return calls

    def _from_parts(self, parts: list[Any], message: Message, calls: list[Any], column: str) -> str:
        """Return the text of a message's parts. Its reasoning goes to `message`, and its calls to `calls`."""
        texts = []
        for part in parts:
            fields = part if isinstance(part, dict) else {"text": part}
            kind = str(fields.get("type") or "text")
            if kind not in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
                raise ValueError(f"a message in '{column}' has a part of type {kind:.40}. {TEXT_ONLY}. Remove the row.")
            refuse_media(fields)
            key = next((key for key in ("text", "value", kind) if fields.get(key) is not None), None)
            if key is None or not (kind == "tool_call" or isinstance(fields[key], str)):
                raise ValueError(
                    f'a part of a message in \'{column}\' has no text. Write it as {{"type": "text", "text": ...}}.'
                )
            others = [name for name, value in fields.items() if name not in ("type", key) and not is_empty(value)]
            self._left_out += [f"{column}.*.content.*.{name}" for name in others]
            if kind == "tool_call":
                calls.append(fields[key])
            elif kind in _REASONING_PARTS:
                message["reasoning_content"] = f"{message.get('reasoning_content', '')}\n{fields[key]}".lstrip("\n")
            else:
                texts.append(fields[key])
        return self._part_separator().join(texts) if len(texts) > 1 else "".join(texts)

    def _link_calls_and_results(self, message: Message, calls: list[Any]) -> None:
        """Give each call an id, and each result the id and the name of its call, since some templates print those."""
        if calls:
            # Mistral's templates want nine letters or digits.
            message["tool_calls"] = [read_call(call, f"call{self._calls + n:05}") for n, call in enumerate(calls)]
            self._calls += len(calls)
            self._unanswered += message["tool_calls"]
        elif message["role"] == "tool" and self._unanswered and "tool_call_id" not in message:
            named = [call for call in self._unanswered if call["function"]["name"] == message.get("name")]
            call = (named or self._unanswered)[0]
            self._unanswered.remove(call)
            message.update(tool_call_id=call["id"], name=message.get("name") or call["function"]["name"])
        elif message["role"] == "tool":
            self._unanswered = [call for call in self._unanswered if call["id"] != message.get("tool_call_id")]
        else:
            self._unanswered = []

    def _check_weight(self, message: Message, column: str) -> None:
        """Checks a message's weight, and keeps it only if it is an assistant's 0. Any other says what holds anyway."""
        if (weight := message.pop("weight", None)) is None or is_empty(weight):
            return
        if message["role"] not in ("assistant", _CALL):
            if weight:
                self._left_out.append(f"the weights of turns in {column} that are not the assistant's")
        elif weight == 0:
            message["weight"] = 0
        elif weight != 1:
            raise ValueError(f"a message in '{column}' has the weight {weight!r:.20}. Make it 1 to train on it, or 0.")


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _present(entry: dict[str, Any]) -> list[str]:
    return [key for key, value in entry.items() if value is not None]


def _is_data(content: dict[str, Any] | list[Any], role: str) -> bool:
    """Return whether this is a call or a tool's result that was left as an object, as opposed to the parts of a
    message.
    """
    entries = content if isinstance(content, list) else [content]
    kinds = [str(entry.get("type")) for entry in entries if isinstance(entry, dict)]
    has_parts = any(kind in _TEXT_PARTS or re.search("image|audio|video|^(input_)?file$", kind) for kind in kinds)
    return role in ("tool", _CALL) and not has_parts


def _joined(first: Message, second: Message) -> Message:
    content = "\n".join(message["content"] for message in (first, second) if message["content"])
    return first | second | {"content": content, "tool_calls": [*first.get("tool_calls", ()), *second["tool_calls"]]}
