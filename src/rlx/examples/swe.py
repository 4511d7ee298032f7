"""Generates a few small repairs in SWE-bench's format, with their files in the row instead of in a repository."""

import difflib
from collections.abc import Iterator

from rlx.records import Row

# The module, the problem, its code, the wrong part and the right one, a check that holds already, and one that fails.
_BUGS = (
    ("totals", "add(2, 3) returns -1 instead of 5.", "def add(a, b):\n    return a - b\n",
     "a - b", "a + b", "add(4, 0) == 4", "add(2, 3) == 5"),
    ("counting", "count_to(3) leaves out the 3.", "def count_to(n):\n    return list(range(1, n))\n",
     "1, n)", "1, n + 1)", "count_to(0) == []", "count_to(3) == [1, 2, 3]"),
    ("extremes", "largest([1, 5, 2]) returns 1.", "def largest(values):\n    return min(values)\n",
     "min(", "max(", "largest([7]) == 7", "largest([1, 5, 2]) == 5"),
    ("means", "mean([1, 2]) returns 1 instead of 1.5.", "def mean(values):\n    return sum(values) // len(values)\n",
     "//", "/", "mean([2, 4]) == 3", "mean([1, 2]) == 1.5"),
    ("parity", "is_even(3) returns True.", "def is_even(n):\n    return n % 1 == 0\n",
     "% 1", "% 2", "is_even(4)", "not is_even(3)"),
    ("shouting", "shout('Hi') returns 'hi' instead of 'HI'.", "def shout(text):\n    return text.lower()\n",
     "lower", "upper", "shout('1') == '1'", "shout('Hi') == 'HI'"),
)  # fmt: skip


def tasks(split: str) -> Iterator[Row]:
    for module, problem, code, wrong, right, holds, fails in _BUGS[:4] if split == "train" else _BUGS[4:]:
        source = f"{module}.py"
        tests = f"tests/test_{module}.py"
        old_tests = f"from {module} import *\n\n\ndef test_old():\n    assert {holds}\n"
        yield {
            "instance_id": module,
            "files": {source: code, tests: old_tests},
            "problem_statement": f"In {source}, {problem}",
            "patch": _diff(source, code, code.replace(wrong, right)),
            "test_patch": _diff(tests, old_tests, f"{old_tests}\n\ndef test_new():\n    assert {fails}\n"),
            "FAIL_TO_PASS": [f"{tests}::test_new"],
            "PASS_TO_PASS": [f"{tests}::test_old"],
        }


def _diff(path: str, old: str, new: str) -> str:
    return "".join(difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}"))
