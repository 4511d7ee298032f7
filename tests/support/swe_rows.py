"""Small repositories that are tested as Django, sympy and pytest are, and their rows in SWE-bench's format."""

import difflib
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

BUGGY = "def add(a, b):\n    return a - b\n"
RIGHT = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return 5\n"  # it passes the new test, and breaks an old one

_DJANGO_RUNNER = """#!/usr/bin/env python3
import sys, unittest
sys.path.insert(0, ".")
labels = [argument for argument in sys.argv[1:] if argument.endswith(".tests")]
suite = unittest.defaultTestLoader.loadTestsFromNames(labels)
sys.exit(not unittest.TextTestRunner(verbosity=2).run(suite).wasSuccessful())
"""
_DJANGO_TESTS = '''import unittest
from calc import add

class SumTests(unittest.TestCase):
    def test_zero(self):
        """Adding zero changes nothing."""
        self.assertEqual(add(4, 0), 4)

    @unittest.skip("needs a database")
    def test_stored(self):
        pass
'''
_SYMPY_RUNNER = """#!/usr/bin/env python3
import runpy, sys
sys.path.insert(0, ".")
failed = False
for name, test in runpy.run_path(sys.argv[-1]).items():
    if name.startswith("test_"):
        try:
            test()
            print(name, "ok")
        except Exception as error:
            failed = True
            print(name, "F" if isinstance(error, AssertionError) else "E")
sys.exit(failed)
"""
_PYTEST_TESTS = """import pytest
from calc import add

@pytest.mark.parametrize("label", ["two words", "/a/long/path"])
def test_zero(label):
    print("x" * 20000)
    assert add(4, 0) == 4

@pytest.mark.xfail
def test_known_to_fail():
    assert add("a", 1)
"""
_NEW_FUNCTION = "\ndef test_sum():\n    assert add(2, 3) == 5\n"


@dataclass(frozen=True)
class Style:
    repo: str
    version: str
    runner: dict
    tests_path: str
    old_tests: str
    new_tests: str
    command: str
    log_parser: str
    fail_to_pass: list
    pass_to_pass: list


STYLES = {
    "django": Style(
        "django/django",
        "4.2",
        {"tests/runtests.py": _DJANGO_RUNNER, "tests/sums/__init__.py": ""},
        "tests/sums/tests.py",
        _DJANGO_TESTS,
        "\n    def test_sum(self):\n        self.assertEqual(add(2, 3), 5)\n",
        "./tests/runtests.py --verbosity 2 sums.tests",
        "parse_log_django",
        ["test_sum (sums.tests.SumTests.test_sum)"],
        ["Adding zero changes nothing.", "test_stored (sums.tests.SumTests.test_stored)"],
    ),
    "sympy": Style(
        "sympy/sympy",
        "1.12",
        {"bin/test": _SYMPY_RUNNER},
        "calc/tests/test_sums.py",
        "from calc import add\n\ndef test_zero():\n    assert add(4, 0) == 4\n",
        _NEW_FUNCTION,
        "bin/test -C --verbose calc/tests/test_sums.py",
        "parse_log_sympy",
        ["test_sum"],
        ["test_zero"],
    ),
    "pytest": Style(
        "pylint-dev/pylint",
        "2.15",
        {"conftest.py": ""},
        "tests/test_sums.py",
        _PYTEST_TESTS,
        _NEW_FUNCTION,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python3 -m pytest -rA tests/test_sums.py",
        "parse_log_pytest_options",
        ["tests/test_sums.py::test_sum"],
        # SWE-bench cuts an id at a space, and a path to its last part.
        [f"tests/test_sums.py::{name}" for name in ("test_zero[two", "test_zero[/path]", "test_known_to_fail")],
    ),
}


def git(folder, *arguments, **options):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()


def diff(path, old, new):
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}")
    return f"diff --git a/{path} b/{path}\n{''.join(lines)}"


def source_patch(new, old=BUGGY):
    return diff("calc/__init__.py", old, new)


def commit_files(folder, files):
    for path, text in files.items():
        file = Path(folder, path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755 if text.startswith("#!") else 0o644)
    git(folder, "init")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "-m", "base")
    return git(folder, "rev-parse", "HEAD")


def classic_row(style, folder):
    """Makes the repository in `folder`. The row has the columns that SWE-bench had before its version 5."""
    files = {"calc/__init__.py": BUGGY, style.tests_path: style.old_tests, ".gitignore": "build/\n", **style.runner}
    return {
        "instance_id": f"{style.repo.replace('/', '__')}-1",
        "repo": style.repo,
        "version": style.version,
        "base_commit": commit_files(folder, files),
        "problem_statement": "add(2, 3) is not 5.",
        "patch": source_patch(RIGHT),
        "test_patch": diff(style.tests_path, style.old_tests, style.old_tests + style.new_tests),
        "FAIL_TO_PASS": json.dumps(style.fail_to_pass),
        "PASS_TO_PASS": json.dumps(style.pass_to_pass),
    }


def with_eval_script(row, style, command=None):
    """The row with the further columns of SWE-bench 5."""
    reset = f"git checkout {row['base_commit']} {style.tests_path}"
    script = (
        f"#!/bin/bash\nset -uxo pipefail\n{reset}\ngit apply -v - <<'EOF_1'\n{row['test_patch']}\nEOF_1\n"
        f": '>>>>> Start Test Output'\n{command or style.command}\n: '>>>>> End Test Output'\n{reset}\n"
    )
    return row | {"eval_script": script, "log_parser": style.log_parser, "eval_type": "pass_and_fail"}
