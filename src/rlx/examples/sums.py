"""This module generates demonstrations and preferences on the quickstart's word problems."""

import random
import re
from collections.abc import Iterator

from rlx.envs.word_problems import word_problems
from rlx.records import Row


def demonstrations(split: str) -> Iterator[Row]:
    """Each answer shows its sum and ends. The rows keep `answer`, so RL and evaluation can use them too."""
    for row in word_problems(split):
        yield row | {"completion": _worked(row, int(row["answer"]))}


def pairs(split: str) -> Iterator[Row]:
    """The rejected answer has the wrong operation, or slips in the result."""
    rng = random.Random(split)
    for row in word_problems(split):
        start = _numbers(row)[0]
        right = int(row["answer"])
        wrong = _worked(row, 2 * start - right) if rng.random() < 0.7 else _worked(row, right, rng.choice((-10, 10)))
        yield {"prompt": row["prompt"], "chosen": _worked(row, right), "rejected": wrong}


def _numbers(row: Row) -> list[int]:
    return list(map(int, re.findall(r"\d+", row["prompt"])))


def _worked(row: Row, result: int, slip: int = 0) -> str:
    start, change = _numbers(row)
    return f"{start} {'+' if result > start else '-'} {change} = {result + slip}"
