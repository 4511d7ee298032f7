"""An entry of `rewards` whose `_target_` is the user's."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.configs import write
from tests.support.runs import read_jsonl

MANUAL = (Path(__file__).parents[2] / "docs/rewards.md").read_text().partition("## Your own class")[2]

MODULE = """
class Count:
    def __init__(self, letter, model="single", times=None):
        self.letter, self.factor = letter, {"single": 1, "double": 2}[model] * (times() if times else 1)

    @classmethod
    def doubled(cls, letter):
        return cls(letter, model="double")

    async def __call__(self, completion, row):
        return self.factor * completion.count(self.letter)

def make_batch(offset):
    return lambda completions, **columns: [offset + columns["n"][0]] * len(completions)

def batch(completions, n, **columns):
    return [n] * len(completions)

def count(completion, row, letter):
    return completion.count(letter)

def number():
    return 1

def broken():
    raise OSError("no such file")

def of_one():
    return lambda completion: 0
"""
FACTOR = """
class Factor:
    def __call__(self):
        return 3
"""


@pytest.fixture(autouse=True)
def modules(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    write("marks_kinds.py", MODULE)
    write("marks_factor.py", FACTOR)
    yield
    for name in [name for name in sys.modules if name.startswith("marks")]:
        del sys.modules[name]


def rollouts(folder="run"):
    return [(line["messages"][-1]["content"], line) for line in read_jsonl(f"{folder}/rollouts/step_1.jsonl")]


def test_the_example_in_the_manual_scores_as_it_says(rlx, small):
    code, recipe = re.findall(r"```\w+\n(.*?)```", MANUAL, re.DOTALL)[:2]
    write("marks.py", code)
    write("recipes/marked.yaml", recipe)
    rlx("+recipe=marked", *small, "rewards.polite.word=a", "rewards.brief.characters=9", "run.steps=1")
    assert {"a" in text for text, _ in rollouts()} == {True, False}
    for text, line in rollouts():
        assert line["reward"] == pytest.approx(line["reward_components"]["env"] + 0.2 * ("a" in text) + (len(text) < 9))


def test_each_kind_of_target_gets_its_arguments_also_from_the_stored_config(rlx, small):
    entries = {
        "plain": "{_target_:marks_kinds.Count,letter:a}",
        "nested": "{_target_:marks_kinds.Count,letter:e,model:double,times:{_target_:marks_factor.Factor}}",
        "factory": "{_target_:marks_kinds.make_batch,offset:100}",
        "column": "{_target_:marks_kinds.batch,n:-7}",  # the rows have a column n too
    }
    rlx(*small, *(f"+rewards.{name}={entry}" for name, entry in entries.items()), "run.steps=1")
    for text, line in rollouts():
        row = int(line["task_id"].rpartition(":")[2])
        expected = {"plain": text.count("a"), "nested": 6 * text.count("e"), "factory": 100 + row, "column": -7}
        assert {name: line["reward_components"][name] for name in entries} == expected
    write("recipes/again.yaml", Path("run/config.yaml").read_text())
    assert "from step 1" in rlx("+recipe=again", "run.steps=2", "dry_run=true")


def test_a_classmethod_is_a_target(rlx, small):
    rlx(*small, "+rewards.twice={_target_:marks_kinds.Count.doubled,letter:a}", "run.steps=1")
    assert all(line["reward_components"]["twice"] == 2 * text.count("a") for text, line in rollouts())


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("_target_:marks_kinds.Cuont", "Did you mean Count?"),
        ("_target_:marks_kinds.Count,leter:a", "Did you mean letter?"),
        ("_target_:marks_kinds.Count", "'letter'"),
        ("_target_:marks_kinds.count,leter:a", "has no argument leter. Did you mean letter?"),
        ("_target_:marks_kinds.count", "takes (completion, row, letter)"),
        ("_target_:marks_kinds.number", "rewards.mine._target_=marks_kinds.number gave a value of type int"),
        ("_target_:marks_kinds.of_one", "It must take (completion, row)"),
        ("_target_:marks_kinds.broken", "no such file"),
        ("_target_:marks_kinds.Count,letter:a,retries:-1", "rewards.mine.retries=-1"),
    ],
)
def test_the_dry_run_refuses_a_wrong_target(rlx, small, entry, message):
    assert message in rlx(*small, f"+rewards.mine={{{entry}}}", "dry_run=true", status=2)


def test_a_resume_compares_the_target_its_arguments_and_its_code(rlx, small):
    entry = "+rewards.mine={_target_:marks_kinds.Count,letter:a,times:{_target_:marks_factor.Factor}}"
    rlx(*small, entry, "+rewards.other.function=tests.support.rewards.zero", "run.steps=1")
    assert "_target_" not in yaml.safe_load(Path("run/config.yaml").read_text())["rewards"]["other"]
    resume = [*small, entry, "+rewards.other.function=tests.support.rewards.zero", "dry_run=true"]
    assert "from step 1" in rlx(*resume, "rewards.mine.timeout=5")
    assert "rewards.mine.letter: a -> b" in rlx(*resume, "rewards.mine.letter=b", status=2)
    write("marks_factor.py", FACTOR.replace("3", "4"))
    assert "return 4" in rlx(*resume, status=2)
    write("marks_factor.py", FACTOR)
    write("marks_kinds.py", MODULE.replace("self.factor * ", "9 * "))
    assert "return 9 * " in rlx(*resume, status=2)


def test_a_resume_compares_an_argument_that_has_the_name_of_a_judges_setting(rlx, small):
    write("marks_patient.py", "def score(completion, row, patience):\n    return patience\n")
    entry = "+rewards.mine={_target_:marks_patient.score,patience:1}"
    rlx(*small, entry, "run.steps=1")
    assert "rewards.mine.patience: 1 -> 50" in rlx(*small, entry, "rewards.mine.patience=50", status=2)


def test_a_misspelt_argument_that_kwargs_would_swallow_is_named(rlx, small):
    write("marks_batch.py", "def score(completions, scale=1, **kwargs):\n    return [scale] * len(completions)\n")
    output = rlx(*small, "+rewards.mine={_target_:marks_batch.score,scael:3}", "dry_run=true")
    assert "no parameter scael, which goes to its **kwargs. Did you mean scale" in output
