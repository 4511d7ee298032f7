"""Reward functions for runs on the tiny models."""

import time


def vowels(completion, row):
    return sum(character in "aeiou" for character in completion) / 8


def has_a(completion, row):
    return float("a" in completion)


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
