"""Which rows env=swe takes, and what it makes of them. Nothing here starts a sandbox."""

from importlib import metadata
from pathlib import Path

import pytest

from rlx.envs.swe.instance import Instance
from rlx.envs.swe.protection import permitted
from rlx.sandbox.workspace import File
from tests.support.runs import write_jsonl
from tests.support.swe_rows import diff

DJANGO = {
    "instance_id": "django__django-1",
    "repo": "django/django",
    "version": "3.1",
    "base_commit": "abc",
    "problem_statement": "It fails.",
    "patch": diff("setup.cfg", "a\n", "b\n"),
    "test_patch": diff("tests/sums/tests.py", "a\n", "b\n") + diff("tests/sums/data.json", "a\n", "b\n"),
    "FAIL_TO_PASS": '["test_sum (sums.tests.SumTests)"]',
    "PASS_TO_PASS": "[]",
}
PYTEST_IDS = {"FAIL_TO_PASS": ["tests/test_a.py::test_a"]}
VERSION_5 = {
    "image": "swebench/sweb.eval.x86_64.django_1776_django-1:latest",
    "eval_script": ": '>>>>> Start Test Output'\ntrue\n: '>>>>> End Test Output'\n",
    "log_parser": "parse_log_django",
    "eval_type": "pass_and_fail",
}
GYM = {"repo": "Project-MONAI/MONAI", "instance_id": "Project-MONAI__MONAI-1"}
SMITH = PYTEST_IDS | {"repo": "swesmith/a__b.1", "image_name": "org/swesmith.x86_64.a_1776_b.1", "test_patch": None}


def test_a_classic_row_gets_the_commands_of_its_repository_and_version():
    script = Instance.of(DJANGO, ".", None).eval_script
    assert script.log_parser == "parse_log_django"
    assert "locale-gen" in script.text
    assert "git checkout abc -- tests/sums/tests.py tests/sums/data.json\n" in script.text
    assert "\n./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 sums.tests\n" in script.text
    assert "python setup.py install" in Instance.of(DJANGO | {"version": "1.11"}, ".", None).eval_script.text


@pytest.mark.parametrize(
    ("columns", "name"),
    [
        ({}, "swebench/sweb.eval.x86_64.django_1776_django-1"),
        (VERSION_5, "swebench/sweb.eval.x86_64.django_1776_django-1"),
        (GYM, "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1"),
        (SMITH, "org/swesmith.x86_64.a_1776_b.1"),
    ],
)
def test_a_row_runs_in_its_published_image_or_in_a_file_named_after_it(columns, name):
    row, template = DJANGO | columns, "images/{image_name}.sif"
    assert Instance.of(row, ".", None).image.removesuffix(":latest") == f"docker://{name}"
    with pytest.raises(ValueError, match=f"`apptainer pull images/{name}.sif docker://{name}`"):
        Instance.of(row, ".", template)
    (file := Path(f"images/{name}.sif")).parent.mkdir(parents=True)
    file.touch()
    assert Instance.of(row, ".", template).image == str(file.absolute())


def test_a_rows_own_image_name_comes_before_the_published_one():
    Path("mine.sif").touch()
    assert Instance.of(DJANGO | {"image_name": "mine"}, ".", "{image_name}.sif").image.endswith("/mine.sif")


@pytest.mark.parametrize("gap", [None, "", float("nan")])
def test_the_gaps_of_a_table_count_as_missing_columns(gap):
    gaps = dict.fromkeys([*VERSION_5, "PASS_TO_PASS", "files", "image_name", "install_config"], gap)
    assert Instance.of(DJANGO | gaps, ".", None) == Instance.of(DJANGO, ".", None)


@pytest.mark.parametrize("files", ['{"a.py": ""}', {"a.py": "", "b.py": None}, [("a.py", "")]])
def test_files_are_read_as_csv_and_parquet_hold_them(files):
    row = DJANGO | PYTEST_IDS | {"files": files}
    assert Instance.of(row, ".", None).files == {"a.py": ""}


def test_pytest_ids_in_a_clone_are_run_by_rlx_itself():
    Path("django/django").mkdir(parents=True)
    instance = Instance.of(DJANGO | PYTEST_IDS, ".", None)
    assert (instance.eval_script, instance.checkout) == (None, (Path("django/django"), "abc"))
    with pytest.raises(ValueError, match="no clone"):
        Instance.of(DJANGO, "repos", None)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"expected_output_json": "{}", "test_patch": None}, "R2E-Gym"),
        ({"install_config": {"test_cmd": "pytest"}}, "SWE-rebench"),
        ({"before_repo_set_cmd": "git reset"}, "SWE-bench Pro"),
        ({"image_assets": '{"test_patch": []}'}, "Multimodal"),
        (VERSION_5 | {"eval_type": "fail_only"}, "only pass_and_fail"),
        (VERSION_5 | {"log_parser": None}, "needs a 'log_parser'"),
        (VERSION_5 | {"eval_script": "pytest"}, "must print"),
        (SMITH | {"FAIL_TO_PASS": ["TestSum"]}, "SWE-smith lists tests such as 'TestSum'"),
        (SMITH | {"patch": ""}, "puts the bug in"),
        ({"version": None, "files": {}}, "not a pytest id"),
        ({"files": {"calc": {"a.py": ""}}}, "text of each file"),
        ({"image": 5}, "path or URL"),
        ({"PASS_TO_PASS": "['single quotes']"}, "must be a list"),
    ],
)
def test_other_layouts_are_refused_by_name(columns, message):
    with pytest.raises(ValueError, match=message):
        Instance.of(DJANGO | columns, ".", None)


def test_tests_and_runners_are_protected_but_not_what_the_rows_own_patch_needs():
    kept = ["django/db/models.py", "django/test/client.py", "src/_pytest/main.py", "setup.cfg"]
    dropped = ["tests/runtests.py", "tests/sums/data.json", "django/test/runner.py", "mypy/test/data.py", "bin/test"]
    dropped += ["sympy/testing/runtests.py", "setup.py", "tox.ini", "pip.py", "unittest/case.py", "../a", "link/a.py"]
    changes = dict.fromkeys(kept + dropped, File(b"")) | {"link": File(b"tests", "link")}
    assert list(permitted(Instance.of(DJANGO, ".", None), changes)) == [*kept, "link"]


def test_a_dry_run_names_the_command_that_installs_swebench(rlx, monkeypatch):
    def version(name, real=metadata.version):
        if name == "swebench":
            raise metadata.PackageNotFoundError(name)
        return real(name)

    monkeypatch.setattr(metadata, "version", version)
    data = f"data.train={write_jsonl('rows.jsonl', [DJANGO])}"
    assert "make install EXTRAS=swe" in rlx("+recipe=grpo_swe", data, "dry_run=true", status=2)
