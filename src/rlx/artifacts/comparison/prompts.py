"""Finds the prompt of a saved rollout, by its content and not by its place in the data."""

import json
from typing import Any

from xxhash import xxh3_128_digest

from rlx.records import Message, first_answer

SavedRollout = dict[str, Any]  # a line of a file in rollouts/


def prompt_of(rollout: SavedRollout) -> list[Message]:
    messages = rollout["messages"]
    has_answer = any(message["role"] == "assistant" for message in messages)
    return messages[: first_answer(messages, rollout["turns"])] if has_answer else messages


def prompt_key(rollout: SavedRollout) -> bytes:
    """Return a hash that rollouts share if they have the same prompt and the same reference answer."""
    return xxh3_128_digest(json.dumps([prompt_of(rollout), rollout["answer"]], sort_keys=True).encode())
