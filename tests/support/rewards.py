"""Reward functions for runs on the tiny models."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path

from rlx import Reward


def vowels(completion, row):
    return sum(character in "aeiou" for character in completion) / 8


def has_a(completion, row):
    return float("a" in completion)


def in_the_row(completion, row):
    return row["score"]


def zero(completion, row):
    return 0.0


def slow_vowels(completion, row):
    time.sleep(0.02)
    return vowels(completion, row)


def only_even_rows(completion, row):
    return vowels(completion, row) if row["n"] % 2 == 0 else 1.0


def always_raises(completion, row):
    raise KeyError("no such column")


def fails_on_row_1(completion, row):
    return {1: None}.get(row["n"], vowels(completion, row))


def hangs_on_row_1(completion, row):
    time.sleep(60 * (row["n"] == 1))
    return vowels(completion, row)


async def stops_the_run_on_row_3(completion, row):
    """The first time, once all else that may run ahead has been graded. Lists what it grades."""
    graded = Path("graded.jsonl")
    if row["n"] == 3 and not Path("stopped").exists():
        while not graded.exists() or len(graded.read_text().splitlines()) < 11 * 4:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.2)
        if not Path("stopped").exists():
            Path("stopped").touch()
            os.kill(os.getppid(), signal.SIGTERM)
        await asyncio.sleep(60)
    with graded.open("a") as file:
        print(json.dumps(row), file=file)
    return vowels(completion, row)


def batch_rank(prompts, completions, completion_ids, n, trainer_state, log_extra, **_):
    """As TRL calls them. It needs the whole group, and a main thread."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    log_extra(
        "seen", [[*own, trainer_state.global_step] for own in zip(prompts, map(len, completion_ids), strict=True)]
    )
    return [None if n[0] == 1 else sorted(completions).index(text) for text in completions]


async def batch_length(completions):
    return [len(completion[0]["content"]) for completion in completions]


def batch_by_kind(completions, tests, **columns):
    return [
        (1 if test is None else len(test)) + (10 if solution is None else 20)
        for test, solution in zip(tests, columns["solution"], strict=True)
    ]


def batch_of_one(completions, **_):
    return [1.0]


def in_parts(completion, row):
    return Reward(len(completion), {"vowels": vowels(completion, row), "a": has_a(completion, row)})


def scaled(completion, row, scale, offset=0.0):
    return scale * row["n"] + offset


def batch_with_bonus(completions, n, bonus=0, **_):
    return [n + bonus for _ in completions]


def batch_by_name(**arguments):
    return [0.0] * len(arguments["completions"])


def right_by_row(completion, row):
    """Every third row has all its answers right, or all wrong."""
    return float("a" in completion or "b" in completion) if row["n"] % 3 else float(row["n"] % 2)
