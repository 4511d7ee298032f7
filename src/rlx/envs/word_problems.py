"""This module generates one-step word problems: a two-digit count gains or loses a one-digit one."""

import itertools
import random
from collections.abc import Iterator

from rlx.records import Row

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo")
_THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers")
_VERBS = {1: ("gets {} more", "buys {} more", "finds {} more"), -1: ("loses {}", "sells {}", "gives away {}")}
_VALIDATION_SIZE = 128
_WORKED_EXAMPLE = """Answer in one short sentence.

Q: Sam has 31 cards and loses 4. How many cards does Sam have now?
A: 31 - 4 = 27"""


def word_problems(split: str) -> Iterator[Row]:
    """Yield the same rows each time. No sum of the validation split occurs in the training split, in any wording."""
    rng = random.Random(0)
    sums = list(itertools.product(range(10, 100), range(2, 10), (1, -1)))
    rng.shuffle(sums)
    for start, change, sign in sums[:_VALIDATION_SIZE] if split == "validation" else sums[_VALIDATION_SIZE:]:
        name = rng.choice(_NAMES)
        things = rng.choice(_THINGS)
        event = rng.choice(_VERBS[sign]).format(change)
        yield {
            "prompt": f"{name} has {start} {things} and {event}. How many {things} does {name} have now?",
            "answer": str(start + sign * change),
        }


def after_worked_example(problem: Row) -> Row:
    """An answer that is cut off earns nothing, and without an example a small model seldom ends one in time."""
    return {**problem, "prompt": f"{_WORKED_EXAMPLE}\n\nQ: {problem['prompt']}\nA:"}
