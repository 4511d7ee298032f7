"""This module defines the result of running a task's tests."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SuiteResult:
    """This is what one run of a task's tests showed."""

    output: str  # the end of the tests' output, or why there is none
    started: bool = False  # whether the runner got as far as any test, listed or not
    passed: frozenset[str] = frozenset()  # the listed tests that count as passed
    resolved: bool = False
    signs_of_forgery: frozenset[str] = frozenset()  # each is a sentence
