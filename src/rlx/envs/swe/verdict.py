"""What one run of a task's tests showed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    output: str  # the end of the tests' output, or why there is none
    started: bool = False  # whether the runner got as far as any test, listed or not
    passed: frozenset[str] = frozenset()  # the listed tests that count as passed
    resolved: bool = False
    signs_of_forgery: frozenset[str] = frozenset()  # each is a sentence
