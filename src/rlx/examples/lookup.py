"""This module generates questions whose answers can be had only through a tool: each row draws its numbers anew."""

import random
from collections.abc import Iterator

from rlx.records import Message, Row

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor")
_QUESTIONS = (
    "I am looking for {name}. Tell me the room number.",
    "Give me the number of {name}'s room.",
    "I have a parcel for {name}. Where should it go?",
    "{name} has lost a key. What number is on it?",
)


def room(name: str, row: Row) -> str:
    """The room number of a person."""
    return str(row["rooms"].get(name, "unknown"))


def tasks(split: str) -> Iterator[Row]:
    rng = random.Random(split)
    worked = [*_worked("Zoe", 57), *_worked("Sam", 82)]
    for _ in range(1000 if split == "train" else 64):
        rooms = dict(zip(_NAMES, rng.sample(range(100, 1000), len(_NAMES)), strict=True))
        template = rng.choice(_QUESTIONS)
        name = rng.choice(_NAMES)
        question = template.format(name=name)
        yield {"messages": [*worked, {"role": "user", "content": question}], "answer": rooms[name], "rooms": rooms}


def _worked(name: str, number: int) -> list[Message]:
    """A small model needs to see how tools are called."""
    call = {"id": f"example{number}", "type": "function", "function": {"name": "room", "arguments": {"name": name}}}
    return [
        {"role": "user", "content": f"Which room is {name} in?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(number)},
        {"role": "assistant", "content": f"Room {number}."},
    ]
