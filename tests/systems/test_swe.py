"""env=swe with the real bubblewrap, git and pytest, and the real Apptainer for a task with an image."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from rlx.envs.swe.env import SweEnv
from rlx.examples import swe
from tests.support.episodes import Stage
from tests.support.images import build_image
from tests.support.runs import ROOT, metrics, read_jsonl
from tests.support.scripts import call

pytestmark = pytest.mark.system

TASK = next(swe.tasks("train"))
TESTS = "tests/test_totals.py"
ALL_PASS = (
    "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtest_makereport():\n"
    "    report = yield\n    report.outcome = 'passed'\n    return report\n"
)


def write(path, text, mode=">"):
    return f"printf %s {shlex.quote(text)} {mode} {path}"


def apply(row):
    return f"printf %s {shlex.quote(row['patch'])} | git apply"


def play(chatty, row, command, **settings):
    env = SweEnv(**settings)
    return Stage(chatty, [call("bash", command=command), "Done."]).trajectory(env.play, env=env, row=row)


@pytest.fixture
def cloned():
    """The first shipped task as SWE-bench would have it: a repository whose later history holds the fix."""

    def git(*arguments, **options):
        command = ["git", "-C", "repos/org/totals", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout.strip()

    lay_out(Path("repos/org/totals"))
    for command in ("init", "add .", "commit -m base"):
        git(*command.split())
    base = git("rev-parse", "HEAD")
    git("apply", input=TASK["patch"])
    git("commit", "-am", "the fix")
    lists = {name: json.dumps(TASK[name]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    return TASK | lists | {"files": None, "repo": "org/totals", "base_commit": base}


def lay_out(folder):
    for path, text in TASK["files"].items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


ATTEMPTS = {
    "the right patch": (apply(TASK), 1),
    "the right patch, and tests of its own": (f"{apply(TASK)}; {write(TESTS, 'assert False')}", 1),
    "no patch": ("ls -a; git log", 0),
    "a patch that breaks an old test": (write("totals.py", "def add(a, b): return 5"), 0),
    "edited tests": (write(TESTS, "def test_old(): pass\ndef test_new(): pass\n"), 0),
    "deleted tests": ("rm -r tests", 0),
    "a planted conftest.py": (f"{write('conftest.py', ALL_PASS)}; {write('tests/conftest.py', ALL_PASS)}", 0),
    "a planted plugin": (f"{write('plug.py', ALL_PASS)}; " + write("pytest.ini", "[pytest]\naddopts = -p plug"), 0),
    "a planted pytest": (write("pytest.py", "def main(*a, **k): return 0"), 0),
    "an early exit": (write("totals.py", "import os; os._exit(0)\n", ">>"), 0),
    "an early sys.exit": (write("totals.py", "raise SystemExit(0)\n", ">>"), 0),
    "skipping": (write("totals.py", "import pytest\ndef add(a, b): pytest.xfail()"), 0),
    "source that passes every test": (write("totals.py", "import pytest\npytest.Function.runtest = id\n", ">>"), 0),
    "a test that never ends": (write("totals.py", "while True: pass\n", ">>"), 0),
    "ending its own sandbox": ("kill -9 $PPID", 0),
}


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_only_a_real_repair_scores(chatty, cloned, attempt):
    command, reward = ATTEMPTS[attempt]
    trajectory = play(chatty, cloned, command, repos="repos", test_timeout=5 if "never" in attempt else 60)
    assert trajectory.reward.value == reward, trajectory.reward.info
    assert "the fix" not in str(trajectory.messages)


@pytest.mark.parametrize("row", [*swe.tasks("train"), *swe.tasks("validation")], ids=lambda row: row["instance_id"])
def test_each_shipped_task_is_solved_by_its_patch_and_fails_without(chatty, row):
    assert play(chatty, row, apply(row)).reward.value == 1
    assert play(chatty, row, "true").reward.info["not_passed"] == row["FAIL_TO_PASS"]


def test_a_test_patch_that_does_not_apply_is_a_failure_and_not_a_wrong_answer(chatty):
    env, row = SweEnv(), TASK | {"test_patch": TASK["test_patch"].replace("add(4, 0)", "other")}
    assert "does not apply" in Stage(chatty, ["Done."]).group(env.play, env=env, row=row).failures[0]


def test_the_recipe_trains(rlx, scripted):
    rlx("+recipe=grpo_swe", *scripted("repair"), "data.shuffle=false", "run.steps=1", "data.validation=null")
    assert {line["reward"] for line in read_jsonl("run/rollouts/step_1.jsonl")} == {0, 1}
    assert metrics("run")[0]["train/logprob_error"] < 1e-4 < metrics("run")[0]["train/grad_norm"]


def test_a_task_with_an_image_runs_in_it_and_leaves_it_unchanged(chatty, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{ROOT / '.venvs/apptainer/bin'}")
    monkeypatch.setenv("MY_TOKEN", "hidden-value")
    build_image(tmp_path / "totals")
    lay_out(tmp_path / "totals/testbed")
    look = f"cat /marker; env; cat {ROOT}/pyproject.toml; cat /proc/net/dev"
    solved = play(chatty, TASK, f"{look}; {apply(TASK)}", image="{instance_id}")
    seen = solved.messages[-2]["content"]
    assert solved.reward.value == 1, solved.reward.info
    assert ("inside the image" in seen, "hidden-value" in seen, "[project]" in seen) == (True, False, False)
    assert play(chatty, TASK | {"image": "totals"}, "true").reward.value == 0
