"""What tells one prompt from another when a share of them is held out. Stored runs rely on these exact bytes."""

from typing import Any

from pydantic_core import to_json

from rlx.data.messages import written_messages
from rlx.records import Message, Row

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def prompt_key(messages: list[Message], row: Row) -> bytes:
    """Return the bytes that are equal for copies of a prompt. For a row without a prompt, the entire row counts."""
    if len(messages) == 1:
        return messages[0]["content"].encode()
    return to_json(messages or row, fallback=str, bytes_mode="base64")


def as_written(cell: Any, role: str = "user") -> list[Message] | None:
    """Return the messages of a cell that has been checked, with their roles and calls as they stand there."""
    if cell is None:
        return None
    if (written := written_messages(cell)) is None:
        return [{"role": role, "content": str(cell)}]
    messages = []
    for entry in written:
        message = entry if isinstance(entry, dict) else {"content": entry}
        if message.get("from") and "value" in message:
            message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
        content = message.get("content")
        if isinstance(content, list):
            content = "".join(str(part.get("text", part) if isinstance(part, dict) else part) for part in content)
        present = {name: value for name, value in message.items() if value is not None}
        messages.append(present | {"role": message.get("role"), "content": str(content or "")})
    return messages
