"""A resume notices an edit to any of the user's modules that the reward imports."""

import json
import sys
from pathlib import Path

import pytest

from rlx.config.build import locate
from rlx.process.imports import import_hashes
from tests.support.configs import write
from tests.support.runs import write_jsonl

ENTRY = """
import rlx
from marking_rules import BONUS

def score(completion, row):
    return len(completion) + BONUS

def lookup(name: str) -> str:
    "Look a name up."
    return str(BONUS)

class Marked(rlx.Env):
    async def play(self, task, chat):
        return score((await chat.complete(task.messages)).text, task.row)
"""


@pytest.fixture(autouse=True)
def fresh_modules(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("marking")]:
        del sys.modules[name]


def hashes_of(source):
    write("marking.py", f"{source}\ndef score(completion, row): ...\n")
    return import_hashes([locate("marking.score", "env.reward")])


@pytest.mark.parametrize(
    "choice",
    [
        ["env=function", "env.reward=marking.score"],
        ["env=prompts", "+rewards.marks.function=marking.score"],
        ["env=tools", "env.python_tool=false", "env.tools=[marking.lookup]"],
        ["env._target_=marking.Marked"],
    ],
    ids=["env.reward", "rewards", "tool", "Env"],
)
@pytest.mark.system
def test_an_edit_to_an_imported_module_refuses_the_resume(rlx, small, choice):
    write("marking.py", ENTRY)
    write("marking_rules.py", "BONUS = 1\nPASSWORD = 'not-for-the-run-folder'\n")
    write_jsonl("train.jsonl", [{"prompt": f"say {n}", "answer": n} for n in range(3)])
    arguments = [*(argument for argument in small if not argument.startswith("env")), *choice]
    rlx(*arguments, "run.steps=1")
    assert "not-for-the-run-folder" not in Path("run/run.json").read_text()

    write("marking_rules.py", '# A comment.\nBONUS = (1)\n\nPASSWORD = "not-for-the-run-folder"\n')
    assert "from step 1" in rlx(*arguments, "dry_run=true")
    write("marking_rules.py", "BONUS = 2\nPASSWORD = 'not-for-the-run-folder'\n")
    assert "the imported module marking_rules has changed" in rlx(*arguments, status=2)
    assert "from step 1" in rlx(*arguments, "run.accept_changes=true", "dry_run=true")


def test_the_recorded_code_has_each_module_once_in_the_order_of_stored_runs(rlx, small):
    texts = {
        "marking": "def score(completion, row):\n    return 0\n\ndef first():\n    return 1",
        "marking_tool": "def second():\n    return 2",
        "marking_extra": "def extra(completion, row):\n    return 3",
    }
    for name, text in texts.items():
        write(f"{name}.py", text)
    env = ["env=tools", "env.python_tool=false", "env.tools=[marking_tool.second,marking.first]"]
    arguments = [argument for argument in small if not argument.startswith("env")]
    rlx(*arguments, *env, "env.reward=marking.score", "+rewards.extra.function=marking_extra.extra", "run.steps=1")
    assert json.loads(Path("run/run.json").read_text())["identity"]["reward code"] == "\n".join(texts.values())


def test_imports_are_followed_through_packages_and_functions_without_running_them():
    write("marking_kit/__init__.py", "raise SystemExit\nfrom . import first")
    write("marking_kit/first.py", "import marking, json, numpy, rlx.records")
    write("marking_kit/plain/second.py", "from ..third import *")  # in a folder without __init__.py
    write("marking_kit/third.py", "print 'from another Python'")
    write("marking_kit/unused.py", "")
    source = (
        "from typing import TYPE_CHECKING\n"
        "if TYPE_CHECKING:\n    import marking_kit.unused\n"
        "def later():\n    import not_installed, __main__\n    from marking_kit.plain.second import check\n"
    )
    assert list(hashes_of(source)) == [f"marking_kit{name}" for name in ("", ".first", ".plain.second", ".third")]


def test_each_change_of_meaning_changes_the_hash():
    versions = ["x = 1", "x = 1.0", "x = True", "x = '1'", "x = None", "x = 0", "y = 1", "x = -1", "x = [1]"]
    versions += ["if a:\n b\n c", "if a:\n b\nc", "if a:\n b\nelse:\n c", "x[a:]", "x[:a]", "a < b", "a <= b", "b < a"]
    hashes = set()
    for version in versions:
        write("marking_rules.py", version)
        hashes.add(hashes_of("def later():\n    import marking_rules")["marking_rules"])
    assert len(hashes) == len(versions)
