"""Questions whose answers can be had only through a tool: each row draws its numbers anew."""

import json
import random
from collections.abc import Iterator

from rlx.records import Message, Row

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor")
_QUESTIONS = (
    "{other} is looking for {name}. Which room is it?",
    "{name} is expecting {other}. Which room should {other} go to?",
    "{other} has a parcel for {name}. Which room does it go to?",
    "{name} has lost a key, says {other}. Which room is it for?",
)


def room(name: str, row: Row) -> str:
    """The room number of a person."""
    return str(row["rooms"].get(name, "unknown"))


def tasks(split: str) -> Iterator[Row]:
    rng = random.Random(split)
    for _ in range(1000 if split == "train" else 64):
        name, other = rng.sample(_NAMES, 2)
        rooms = dict(zip((name, other), rng.sample(range(100, 1000), 2), strict=True))
        question = rng.choice(_QUESTIONS).format(name=name, other=other)
        yield {"messages": [*_EXAMPLE, {"role": "user", "content": question}], "answer": rooms[name], "rooms": rooms}


_CALL = {"id": "example01", "type": "function", "function": {"name": "room", "arguments": json.dumps({"name": "Zoe"})}}
_EXAMPLE: list[Message] = [
    {"role": "user", "content": "Which room is Zoe in?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "example01", "content": "57"},
    {"role": "assistant", "content": "Room 57."},
]
