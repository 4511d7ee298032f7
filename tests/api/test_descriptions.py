import subprocess
import sys
from pathlib import Path

import pytest

from rlx.api.descriptions import describe, describing

CELL = """
import functools, re, threading
import numpy as np, torch

LIMIT, WORDS, PATTERN = 3, {"red", "green", "blue"}, re.compile("a+")
TABLE, WEIGHTS, LOCK = np.arange(5000), torch.ones(5000, dtype=torch.bfloat16), threading.Lock()
UNUSED = 1

@functools.cache
def count(text, unit="word"):
    return count(text[1:]) + 10

class Base:
    bonus = 0.25

    @property
    def level(self):
        return LIMIT * 7

class Grader(Base):
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, completion, row, offset):
        import helper
        return [count(word) for word in WORDS], PATTERN, TABLE, WEIGHTS, LOCK

reward = functools.partial(Grader(2), offset=0.5)
"""


def described(cell):
    variables = {"__name__": "__main__"}
    exec(cell, variables)
    return describe("reward", variables["reward"])


@pytest.fixture(autouse=True)
def _helper(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("helper.py").write_text("def f(): return 1")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 3,", "= 4,"),
        ('"blue"', '"pink"'),
        ('"a+"', '"a*"'),
        ("np.arange(5000)", "np.arange(5000) * (np.arange(5000) != 2500)"),
        ("torch.ones", "torch.zeros"),
        ("+ 10", "- 10"),
        ('unit="word"', 'unit="letter"'),
        ("0.25", "0.5"),
        ("* 7", "* 8"),
        ("Grader(2)", "Grader(3)"),
        ("offset=0.5", "offset=0.6"),
    ],
)
def test_whatever_the_function_reads_counts(old, new):
    assert described(CELL.replace(old, new)) != described(CELL)


def test_a_module_that_it_imports_counts():
    before = described(CELL)
    Path("helper.py").write_text("def f(): return 2")
    assert described(CELL) != before


def test_the_rest_of_the_cell_does_not_count():
    assert described("\n# A comment.\n" + CELL.replace("UNUSED = 1", "UNUSED = 2")) == described(CELL)


def test_a_key_is_neither_shown_nor_compared():
    first, second = (described(f"API_KEY = 'sk-{n}234567890abcdefghijklm'\nreward = lambda: API_KEY") for n in (1, 2))
    assert first == second
    assert "sk-" not in str(first)


@pytest.mark.system
def test_another_process_gives_the_same_description():
    program = f"{CELL}\nfrom rlx.api.descriptions import describe\nprint(describe('reward', reward))"
    outputs = {subprocess.check_output([sys.executable, "-c", program]) for _ in range(2)}
    assert len(outputs) == 1


def test_only_the_arguments_that_are_read_count():
    cell = "import argparse\nargs = argparse.Namespace(weight=1, steps=2)\nreward = lambda: args.weight"
    assert described(cell.replace("steps=2", "steps=3")) == described(cell)
    assert described(cell.replace("weight=1", "weight=3"))["reward, its variable args.weight"] == "3"


def test_the_settings_of_a_librarys_callable_count_and_no_address_does():
    cell = "import torch, numpy\nf, rng = torch.nn.Softmax(0), numpy.random.default_rng(0)\n"
    cell += "f.bonus = 1\nreward = lambda: (f, rng)"
    assert described(cell) == described(cell)
    assert described(cell.replace("bonus = 1", "bonus = 2")) != described(cell)


def test_what_a_run_changes_is_forgiven_to_that_instance_alone():
    class Levels:
        def __init__(self, level):
            self.level = level

    used = Levels(0)
    with describing({"env": used}) as before:
        used.level, used.client = 2, object()
    assert describe("env", used) == before["env"] == describe("env", Levels(0))
    assert describe("env", Levels(2))["env, its variable self.level"] == "2"
