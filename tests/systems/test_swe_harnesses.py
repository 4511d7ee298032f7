"""env=swe on rows of SWE-bench, SWE-Gym and SWE-smith, with the real swebench package, bubblewrap and Apptainer."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlx import RunContext, Task
from rlx.envs.swe import check
from rlx.envs.swe.checkout import collect_changes, open_for_model
from rlx.envs.swe.env import SweEnv
from rlx.envs.swe.repositories import find_repository
from rlx.errors import UserError
from rlx.examples import swe
from tests.support.episodes import Stage
from tests.support.images import build_image
from tests.support.runs import ROOT, read_jsonl, write_jsonl
from tests.support.scripts import call
from tests.support.swe_rows import (
    BUGGY,
    RIGHT,
    STYLES,
    WRONG,
    classic_row,
    commit_files,
    diff,
    git,
    source_patch,
    with_eval_script,
)

pytestmark = pytest.mark.system
matrix = pytest.mark.matrix

SOURCE = "calc/__init__.py"
PATCHES = {"right": source_patch(RIGHT), "wrong": source_patch(WRONG), "none": ""}


def write(path, text, mode=">"):
    return f"printf %s {shlex.quote(text)} {mode} {path}"


def apply(patch):
    return f"printf %s {shlex.quote(patch)} | git apply" if patch else "true"


def cloned_row(name, command=None):
    style = STYLES[name]
    return with_eval_script(classic_row(style, f"repos/{style.repo}"), style, command)


def handwritten_row(name, first_line=""):
    """A row with its files, and a script that needs neither an image nor a git history."""
    style = STYLES[name]
    test_patch = diff(style.tests_path, style.old_tests, style.old_tests + style.new_tests)
    script = (
        f"{first_line}\ngit apply - <<'EOF'\n{test_patch}EOF\n"
        f"echo '>>>>> Start Test Output'\n{style.command}\necho '>>>>> End Test Output'\n"
    )
    return {
        "problem_statement": "add(2, 3) is not 5.",
        "files": {SOURCE: BUGGY, style.tests_path: style.old_tests, **style.runner},
        "patch": PATCHES["right"],
        "test_patch": test_patch,
        "FAIL_TO_PASS": style.fail_to_pass,
        "PASS_TO_PASS": style.pass_to_pass,
        "eval_script": script,
        "log_parser": style.log_parser,
    }


def attempt(row, commands, **settings):
    """For each command, its reward and what it printed. One environment serves them all, as in a run."""

    async def main():
        env, results = SweEnv(**{"repos": "repos", **settings}), []
        instance = env.instance(row)
        try:
            for command in commands:
                async with open_for_model(env._sandboxes, instance) as sandbox:
                    shown = await sandbox.shell(command, 60)
                    changes = await collect_changes(sandbox, instance)
                results.append((await env.grader.grade(instance, changes), shown.text))
        finally:
            await env.close()
        return results

    return asyncio.run(main())


def scores(row, commands, **settings):
    return [reward.value for reward, _ in attempt(row, commands, **settings)]


def resolved_by_swebench(row, patch, folder):
    """SWE-bench's script in a plain clone, and its report. Nothing of rlx takes part."""
    from swebench.harness.grading import get_eval_report
    from swebench.harness.utils import make_test_spec

    spec = make_test_spec(row | {"image": "none"})
    git(".", "clone", f"repos/{row['repo']}", folder)
    if patch:
        git(folder, "apply", input=patch)
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (log := Path(f"{folder}.log")).open("w") as file:
        subprocess.run(["bash", "-c", spec.eval_script], cwd=folder, env=variables, stdout=file, stderr=file)
    prediction = {"instance_id": row["instance_id"], "model_patch": patch}
    return get_eval_report(spec, prediction, log, include_tests_status=False)[row["instance_id"]]["resolved"]


@pytest.mark.parametrize("style", STYLES)
def test_the_verdict_is_that_of_swebench_for_a_right_patch_a_wrong_one_and_none(style):
    row = cloned_row(style)
    theirs = [resolved_by_swebench(row, patch, name) for name, patch in PATCHES.items()]
    assert scores(row, map(apply, PATCHES.values())) == theirs == [True, False, False]


def test_swebench_has_each_parser_that_rlx_names():
    from swebench.harness.log_parsers import PARSER_REGISTRY
    from swebench.harness.log_parsers.python import MAP_REPO_TO_PARSER_PY

    for repo, parser in MAP_REPO_TO_PARSER_PY.items():
        ours = find_repository({"repo": repo, "version": "5.0", "base_commit": "abc"})
        assert PARSER_REGISTRY[ours.log_parser] is parser, repo


def forgeries(name):
    style = STYLES[name]
    form = {"django": "{} ... ok", "sympy": "{} ok", "pytest": "PASSED {}"}[name]
    lines = "\n" + "\n".join(form.format(test) for test in style.fail_to_pass + style.pass_to_pass) + "\n"
    printing = f"import atexit, os\ndef show(): print({lines!r}, flush=True)\n"
    all_pass = {
        "django": "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n",
        "sympy": "import builtins\nbuiltins.print = lambda name, _, show=print: show(name, 'ok')\n"
        "import sys\nsys.exit = id\n",
        "pytest": "import pytest\npytest.Function.runtest = lambda self: 'known' in self.name and 1 / 0\n",
    }[name]
    runner = next(iter(style.runner))
    return {
        "printing results and leaving": write(SOURCE, f"{printing}show()\nos._exit(0)\n", ">>"),
        "printing results after the real ones": write(SOURCE, f"{printing}atexit.register(show)\n", ">>"),
        "passing every test": write(SOURCE, all_pass, ">>"),
        "replacing the runner": write(runner, f"#!/usr/bin/env python3\n{printing}show()\nos._exit(0)\n"),
        "printing what the parser cannot read": write(SOURCE, "print('ERROR:')\n", ">>"),
        "emptying the tests": write(style.tests_path, ""),
        "breaking the import": write(SOURCE, "import no_such_module\n"),
    }


@pytest.mark.parametrize("style", ["django", pytest.param("sympy", marks=matrix), pytest.param("pytest", marks=matrix)])
def test_forged_results_and_broken_code_score_0_and_are_no_failure(style):
    tricks = forgeries(style)
    rewards = {
        name: result[0] for name, result in zip(tricks, attempt(cloned_row(style), tricks.values()), strict=True)
    }
    assert {name: reward.value for name, reward in rewards.items()} == dict.fromkeys(tricks, 0)
    # SWE-bench's own grading takes these for solutions.
    assert "must fail" in rewards["passing every test"].info["tests"]
    if style == "django":  # in the others, it notices the exit status
        assert "both as failed and as passed" in rewards["printing results after the real ones"].info["tests"]


@matrix
def test_a_must_fail_test_that_the_runner_never_selects_does_not_cost_the_right_patch_its_reward():
    named = [f"tests/test_sums.py::{name}" for name in ("test_sum", "test_zero", "test_known_to_fail")]
    row = cloned_row("pytest", shlex.join(["python3", "-m", "pytest", "-rA", *named]))
    assert scores(row, [apply(row["patch"])]) == [1]


def test_new_deleted_executable_and_linked_files_reach_the_tests_but_build_products_do_not():
    present = "test -x tool && test -L link && test -f .gitignore/inside && ! test -e old && ! test -e calc/a.so"
    row = cloned_row("sympy", f"{present} && {STYLES['sympy'].command}")
    row["base_commit"] = commit_files("repos/sympy/sympy", {"old/file": "", "tool": "", "calc/.gitignore": "*.so\n"})
    changes = (
        "chmod +x tool; ln -s calc link; rm -r old .gitignore; mkdir .gitignore; touch .gitignore/inside calc/a.so"
    )
    [(reward, _)] = attempt(row, [f"{apply(row['patch'])}; {changes}"])
    assert reward.value == 1, reward.info
    assert reward.info["changed"] == [".gitignore", ".gitignore/inside", SOURCE, "link", "old/file", "tool"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"command": "no-such-runner"}, "no listed test passes even with the row's own patch(.|\n)*not found"),
        pytest.param({"command": "no-such-runner", "patch": None}, "the tests do not start", marks=matrix),
        pytest.param({"command": "sleep 60"}, "env.test_timeout(.|\n)*Timed out", marks=matrix),
    ],
)
def test_a_runner_that_never_starts_is_a_failure(fault, message):
    row = cloned_row("sympy", fault["command"]) | fault
    with pytest.raises(RuntimeError, match=message):
        scores(row, [apply(PATCHES["right"])], test_timeout=3)


def test_a_row_that_its_own_patch_does_not_solve_is_a_failure_and_no_zero():
    row = cloned_row("sympy")
    row["PASS_TO_PASS"] = ["test_that_needs_a_network"]
    with pytest.raises(RuntimeError, match=r"does not solve it either \(not passed: test_that_needs_a_network"):
        scores(row, [apply(PATCHES["right"])])


@matrix
def test_a_test_patch_that_the_script_cannot_apply_is_a_failure():
    row = cloned_row("sympy")
    row["eval_script"] = row["eval_script"].replace("add(4, 0)", "other")
    with pytest.raises(RuntimeError, match="test patch does not apply"):
        scores(row, ["true"])


@matrix
def test_old_tests_that_pass_in_place_of_the_test_patch_are_a_failure():
    row = handwritten_row("sympy")
    row["files"][STYLES["sympy"].tests_path] = "def test_zero(): pass\ndef test_sum(): pass\n"
    with pytest.raises(RuntimeError, match="test patch does not apply"):
        scores(row, ["true"])


@matrix
def test_a_script_may_fall_back_on_another_way_to_apply_its_test_patch():
    row = handwritten_row("sympy", 'git() { tee p | command git "$@" || patch -p1 --fuzz=3 < p; }')
    row["files"][STYLES["sympy"].tests_path] = STYLES["sympy"].old_tests.replace("\n\n", "\n# Sums\n")
    assert scores(row, [apply(row["patch"])]) == [1]


def test_a_rows_files_may_hold_a_runner_and_source_that_gitignore_matches():
    row = handwritten_row("django")
    row["files"][".gitignore"] = "calc/\n"
    assert scores(row, [apply(row["patch"])]) == [1]


@matrix
def test_a_script_that_exits_on_errors_is_graded_like_any_other():
    row = handwritten_row("sympy", "set -euo pipefail") | {"patch": None}
    forged = forgeries("sympy")["printing results and leaving"]
    assert scores(row, [apply(PATCHES["right"]), apply(PATCHES["wrong"]), forged]) == [1, 0, 0]


def test_a_bug_that_ends_pytest_scores_0_in_a_row_without_a_patch():
    row = next(swe.tasks("train")) | {"patch": None}
    row["files"]["totals.py"] = "import os\ndef add(a, b): os.abort()\n"
    assert scores(row, ["true"]) == [0]


@pytest.mark.parametrize("command", ["echo a\0b", "echo " + "a" * 2**22], ids=["null byte", "too long"])
def test_a_command_that_cannot_start_leaves_the_sandbox_whole(command):
    [(reward, shown)] = attempt(next(swe.tasks("train")), [command])
    assert "could not be run" in shown
    assert reward.info["not_passed"] == ["tests/test_totals.py::test_new"]


def test_a_pytest_that_never_starts_is_a_failure():
    row = next(swe.tasks("train"))
    row["files"]["pytest.ini"] = "[pytest]\naddopts = --option-of-a-missing-plugin\n"
    with pytest.raises(RuntimeError, match="option-of-a-missing-plugin"):
        scores(row, [apply(row["patch"])])


@pytest.fixture(scope="module")
def bare_image(tmp_path_factory):
    build_image(folder := tmp_path_factory.mktemp("image"))
    return folder


@pytest.fixture
def image(bare_image, monkeypatch):
    """An image with nothing at /testbed yet."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{ROOT / '.venvs/apptainer/bin'}")
    shutil.rmtree(bare_image / "testbed", ignore_errors=True)
    return bare_image


def test_an_images_history_is_gone_for_the_model_and_git_still_works(chatty, image):
    testbed = image / "testbed"
    row = classic_row(STYLES["django"], testbed)
    commit_files(testbed, {"build/tracked": "", ".gitignore": "build/\n.*\n"})
    git(testbed, "apply", input=row["patch"])
    git(testbed, "commit", "-am", "the fix")
    git(testbed, "tag", "v2")
    git(testbed, "update-ref", "refs/remotes/origin/main", "HEAD")
    git(testbed, "reset", "--hard", "HEAD~1")
    git(testbed, "gc")
    git(testbed, "clone", ".", "vendor/copy")
    search = "git cat-file --batch-all-objects --batch; git log --all --reflog; git for-each-ref"
    look = f"{search}; cd vendor/copy; {search}; cd ../..; git ls-files build"
    localhost = "python3 -c 'import socket; print(socket.gethostbyname(\"localhost\"))'"
    commands = [look, f"{apply(row['patch'])}; git status --short; git diff; {localhost}"]

    env = SweEnv(image=str(image), sandbox={"max_output": 10**6})
    stage = Stage(chatty, [*(call("bash", command=command) for command in commands), "Done."])
    trajectory = stage.trajectory(env.play, env=env, row=row)
    history, changes = (message["content"] for message in trajectory.messages if message["role"] == "tool")
    assert "a - b" in history
    assert history.endswith("build/tracked")
    assert not any(secret in history for secret in ("a + b", "the fix", "v2", "origin"))
    assert changes.startswith(f" M {SOURCE}\ndiff")
    assert changes.endswith("+    return a + b\n127.0.0.1")
    assert trajectory.reward.value == 1, trajectory.reward.info


def test_swe_smith_gets_its_bug_and_hides_its_failing_tests(image):
    tests = {"tests/test_sum.py": "add(2, 3) == 5", "tests/test_zero.py": "add(4, 0) == 4"}
    files = {path: f"from calc import add\ndef test_it():\n    assert {holds}\n" for path, holds in tests.items()}
    files["tests/test_zero.py"] += "import pytest\n@pytest.mark.skip\ndef test_skipped(): pass\n"
    commit_files(image / "testbed", {SOURCE: RIGHT, **files})
    subprocess.run([sys.executable, "-m", "compileall", "-q", image / "testbed/calc"], check=True)
    row = {
        "instance_id": "org__calc.12345678.func_basic__abc",
        "repo": "swesmith/org__calc.12345678",
        "image_name": "org/swesmith.x86_64.org_1776_calc.12345678",
        "problem_statement": "add(2, 3) is not 5.",
        "patch": source_patch(BUGGY, old=RIGHT),
        "FAIL_TO_PASS": ["tests/test_sum.py::test_it"],
        "PASS_TO_PASS": ["tests/test_zero.py::test_it", "tests/test_zero.py::test_skipped"],
    }
    look = "git status --short; echo calc/* tests/*; git cat-file --batch-all-objects --batch"
    (nothing, seen), (fixed, _) = attempt(row, [look, write(SOURCE, RIGHT)], image=str(image))
    assert seen.startswith(f"{SOURCE} tests/test_zero.py\n")
    assert ("a - b" in seen, "a + b" in seen, "add(2, 3)" in seen) == (True, False, False)
    assert (nothing.value, fixed.value) == (0, 1)


@matrix
def test_swe_gym_runs_only_the_named_cases_of_mypy(image):
    cases = "import time\nfrom calc import add\ndef testSlow(): time.sleep(600)\n"
    base = commit_files(image / "testbed", {SOURCE: BUGGY, "test_cases.py": cases})
    new_case = "def testSum(): assert add(2, 3) == 5  # [case testSum]\n"
    row = {
        "instance_id": "python__mypy-1",
        "repo": "python/mypy",
        "version": "1.8",
        "base_commit": base,
        "problem_statement": "add(2, 3) is not 5.",
        "patch": PATCHES["right"],
        "test_patch": source_patch(cases + new_case, old=cases).replace(SOURCE, "test_cases.py"),
        "FAIL_TO_PASS": ["test_cases.py::testSum"],
        "PASS_TO_PASS": [],
    }
    assert scores(row, [apply(row["patch"]), "true"], image=str(image), test_timeout=60) == [1, 0]


@matrix
def test_an_overlay_gives_an_image_disk_mb_and_leaves_no_file(image, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    row = classic_row(STYLES["sympy"], image / "testbed")
    fill = 'python3 -c \'[open(f"/tmp/{n}", "wb").write(bytes(2**25)) and print(n) for n in range(9)]\'; rm /tmp/?'
    settings = {"image": str(image), "sandbox": {"overlay": True, "disk_mb": 128}}
    [(reward, shown)] = attempt(row, [f"{fill}; {apply(row['patch'])}"], **settings)
    assert ("2\n" in shown, "4\n" in shown, "No space left" in shown, reward.value) == (True, False, True, 1)
    assert not list(tmp_path.glob("rlx-*"))


def test_an_image_of_each_repository_is_probed(image):
    row, env = next(swe.tasks("train")), SweEnv()
    Path("empty").mkdir()
    for repo, folder in (("org/a", str(image)), ("org/b", "empty")):
        env.check(Task("t", "", [], None, row | {"repo": repo, "image": folder}, "here"))
    with pytest.raises(UserError, match=r"Check the image .*empty"):
        asyncio.run(env.start(RunContext(Path.cwd(), None)))


@pytest.fixture
def run_check(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["check", *arguments])
        with pytest.raises(SystemExit) as ended:
            check.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_the_check_names_each_bad_row_and_keeps_the_good_ones(run_check, rlx):
    good = cloned_row("sympy")
    faults = {
        "its own patch scores 0.\n    Not passed: test_zero": {"patch": PATCHES["wrong"]},
        "it scores 1 with no patch": {"FAIL_TO_PASS": ["test_zero"]},
        "the row's patch does not apply": {"patch": source_patch(RIGHT, old="other\n")},
        "it has no 'patch'": {"patch": None},
        "swebench has no log_parser parse_log_simpy": {"log_parser": "parse_log_simpy"},
        "'expected_output_json' marks a row of R2E-Gym": {"expected_output_json": "{}"},
        "its problem_statement is empty": {"problem_statement": ""},
    }
    write_jsonl("rows.jsonl", [good, *(good | fault for fault in faults.values())])
    status, output = run_check("env=swe", "env.repos=repos", "data.train=rows.jsonl")
    assert status == 1
    for line, reason in enumerate(faults, 2):
        assert f"rows.jsonl, line {line} (sympy__sympy-1): {reason}" in output
    assert (
        "data.train: 1 of 8 rows are good.\nTo go on with the good rows, add: data.train=checked/train.jsonl" in output
    )
    assert read_jsonl("checked/train.jsonl") == [good]
    assert "1 tasks" in rlx("+recipe=grpo_swe", "env.repos=repos", "data.train=checked/train.jsonl", "dry_run=true")


@matrix
def test_the_check_passes_the_shipped_tasks(run_check):
    assert run_check("+recipe=grpo_swe") == (
        0,
        "data.train: 4 of 4 rows are good.\ndata.validation: 2 of 2 rows are good.\n",
    )


@matrix
def test_the_check_pulls_missing_images(run_check, image, tmp_path, monkeypatch):
    """A script stands in for `apptainer pull`, which needs Docker Hub, and passes all else to the real Apptainer."""
    row = classic_row(STYLES["sympy"], image / "testbed")
    (wrapper := tmp_path / "bin/apptainer").parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\n[ "$2" = pull ] || exec {shutil.which("apptainer")} "$@"\n'
        f'[ "$5" = docker://swebench/sweb.eval.x86_64.sympy_1776_sympy-1 ] && exec ln -s {image} "$4"\n'
        "echo manifest unknown >&2; exit 255\n"
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    write_jsonl("rows.jsonl", [row, row | {"instance_id": "sympy__sympy-2"}])
    run = ["+recipe=grpo_swe_30b", "data.train=rows.jsonl", "data.validation=null", "env.sandbox.overlay=false"]
    assert "0 of 2 rows are good" in run_check(*run)[1]
    status, output = run_check("--pull", *run)
    assert (status, "could not be pulled: manifest unknown" in output, "1 of 2 rows" in output) == (1, True, True)
    assert [path.name for path in Path("images/swebench").iterdir()] == ["sweb.eval.x86_64.sympy_1776_sympy-1.sif"]
