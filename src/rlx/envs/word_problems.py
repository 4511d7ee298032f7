"""One-step word problems: a two-digit count gains or loses a one-digit one."""

import itertools
import random
from collections.abc import Iterator

from rlx.records import Row

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Farah", "Gus", "Hana", "Ivan", "Jo")
_THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers")
_VERBS = {1: ("gets {} more", "buys {} more", "finds {} more"), -1: ("loses {}", "sells {}", "gives away {}")}
_VALIDATION_SIZE = 128


def word_problems(split: str) -> Iterator[Row]:
    """Always the same rows. No sum of the validation split occurs in the training split, in any wording."""
    rng = random.Random(0)
    sums = list(itertools.product(range(10, 100), range(2, 10), (1, -1)))
    rng.shuffle(sums)
    for start, change, sign in sums[:_VALIDATION_SIZE] if split == "validation" else sums[_VALIDATION_SIZE:]:
        name, things, event = rng.choice(_NAMES), rng.choice(_THINGS), rng.choice(_VERBS[sign]).format(change)
        yield {
            "prompt": f"{name} has {start} {things} and {event}. How many {things} does {name} have now?",
            "answer": str(start + sign * change),
        }
