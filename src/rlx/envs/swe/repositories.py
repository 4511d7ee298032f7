"""Lists how SWE-bench and SWE-Gym test each of their repositories, for rows that carry no `eval_script`.

SWE-bench's rows had none before its version 5, whose package no longer derives one, and SWE-Gym's have none. The
commands are those of swebench 4.1.0 and of SWE-Gym's fork at 242429c. Steps that only download dependencies are left
out, since the images have those and the sandbox has no network.
"""

import re
import shlex
from dataclasses import dataclass, replace

from rlx.envs.swe.patches import files_after, files_before
from rlx.records import Row

START_MARKER = ">>>>> Start Test Output"
END_MARKER = ">>>>> End Test Output"

_PIP = "python -m pip install"
_DATA_SUFFIXES = (".json", ".png", "csv", ".txt", ".md", ".jpg", ".jpeg", ".pkl", ".yml", ".yaml", ".toml")
_CLASSIC = "-vv -o console_output_style=classic"
_UTF8 = "export LANG=en_US.UTF-8 LANGUAGE=en_US:en LC_ALL=en_US.UTF-8"


@dataclass(frozen=True)
class Repository:
    """These are the commands that build and test one repository, with the parser for their log."""

    test: str = "pytest -rA"  # the files of the test patch follow it
    install: str = f"{_PIP} -e ."  # this also rebuilds compiled code
    log_parser: str = "parse_log_pytest"  # a name in swebench's PARSER_REGISTRY
    setup: str = ""


_SWE_BENCH = {
    "astropy/astropy": Repository(install=f"{_PIP} -e .[test] --verbose", log_parser="parse_log_astropy"),
    "django/django": Repository(
        "./tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1", log_parser="parse_log_django"
    ),
    "marshmallow-code/marshmallow": Repository(install=f"{_PIP} -e '.[dev]'"),
    "matplotlib/matplotlib": Repository(log_parser="parse_log_matplotlib"),
    "mwaskom/seaborn": Repository("pytest --no-header -rA", f"{_PIP} -e .[dev]", "parse_log_seaborn"),
    "pallets/flask": Repository(),
    "psf/requests": Repository(install=f"{_PIP} .", log_parser="parse_log_requests"),
    "pvlib/pvlib-python": Repository(install=f"{_PIP} -e .[all]"),
    "pydata/xarray": Repository(),
    "pydicom/pydicom": Repository(log_parser="parse_log_pydicom"),
    "pylint-dev/astroid": Repository(),
    "pylint-dev/pylint": Repository(log_parser="parse_log_pylint"),
    "pytest-dev/pytest": Repository(),
    "pyvista/pyvista": Repository(),
    "scikit-learn/scikit-learn": Repository(
        install=f"{_PIP} -v --no-use-pep517 --no-build-isolation -e .", log_parser="parse_log_scikit"
    ),
    "sphinx-doc/sphinx": Repository("tox --current-env -epy39 -v --", f"{_PIP} -e .[test]", "parse_log_sphinx"),
    "sqlfluff/sqlfluff": Repository(),
    "sympy/sympy": Repository(
        "PYTHONWARNINGS='ignore::UserWarning,ignore::SyntaxWarning' bin/test -C --verbose", log_parser="parse_log_sympy"
    ),
}
_SWE_GYM = {
    "bokeh/bokeh": Repository("pytest -rA -n0", install=""),  # its build downloads JavaScript packages
    "conan-io/conan": Repository("pytest -n0 -rA", install="", setup="export PYTHONPATH=${PYTHONPATH:-}:$(pwd)"),
    "dask/dask": Repository("pytest -n0 -rA --color=no", f"{_PIP} --no-deps -e ."),
    "facebookresearch/hydra": Repository("pytest -rA --tb=long"),
    "getmoto/moto": Repository("pytest -n0 -rA"),
    "iterative/dvc": Repository(),
    "modin-project/modin": Repository("pytest -n0 -rA"),
    "pandas-dev/pandas": Repository(
        "pytest -rA --tb=long", f"{_PIP} -ve . --no-build-isolation -Ceditable-verbose=true"
    ),
    "project-monai/monai": Repository(install="python setup.py develop"),
    "pydantic/pydantic": Repository(f"pytest -rA --tb=short {_CLASSIC} --no-header", "", "parse_log_pytest_v2"),
    "python/mypy": Repository("pytest -n0 -rA -k"),
}


def find_repository(row: Row) -> Repository | None:
    """Return the commands for the row's `repo` and `version`, or None if it is from neither data set."""
    name = str(row.get("repo")).lower()
    version = row.get("version")
    repository = _SWE_BENCH.get(name) or _SWE_GYM.get(name)
    if repository is None or version in (None, "") or not isinstance(row.get("base_commit"), str):
        return None
    return _at_version(name, repository, tuple(map(int, re.findall(r"\d+", str(version)))))


def _at_version(name: str, repository: Repository, version: tuple[int, ...]) -> Repository:
    match name:
        case "astropy/astropy" if version < (3,):
            return replace(repository, test=f"pytest -rA {_CLASSIC} --tb=no")
        case "django/django" if version < (3,):
            test = "./tests/runtests.py --verbosity 2" if version == (1, 9) else repository.test
            setup = _UTF8 if version >= (1, 7) else ""
            return replace(repository, test=test, install="python setup.py install", setup=setup)
        case "django/django" if version < (4,):
            return replace(repository, setup=f"sed -i '/en_US.UTF-8/s/^# //g' /etc/locale.gen && locale-gen; {_UTF8}")
        case "matplotlib/matplotlib" if version < (3,):
            return replace(repository, install="python setup.py build; python setup.py install")
        case "matplotlib/matplotlib" if version >= (3, 8):
            return replace(repository, install=f'{_PIP} --no-build-isolation -e ".[dev]"')
        case "mwaskom/seaborn" if version < (0, 12):
            return replace(repository, install=f"{_PIP} -e .")
        case "python/mypy" if version >= (1, 7):
            return replace(repository, test="pytest -rA -k")
    return repository


def published_image(row: Row) -> str | None:
    """Return the name on Docker Hub of the image that the row's data set publishes for it."""
    name = str(row.get("repo")).lower()
    instance_id = str(row.get("instance_id") or "").lower()
    if not instance_id or not find_repository(row):
        return None
    if name in _SWE_BENCH:
        return f"swebench/sweb.eval.x86_64.{instance_id.replace('__', '_1776_')}"
    return f"xingyaoww/sweb.eval.x86_64.{instance_id.replace('__', '_s_')}"


def write_eval_script(row: Row, repository: Repository) -> str:
    """Return a script of the form that the rows of SWE-bench 5 carry."""
    test_patch = row["test_patch"]
    old_tests = files_before(test_patch)
    lines = [
        "#!/bin/bash",
        "set -uxo pipefail",
        "source /opt/miniconda3/bin/activate",
        "conda activate testbed",
        repository.setup,
        repository.install,
        shlex.join(["git", "checkout", row["base_commit"], "--", *old_tests]) if old_tests else "",
        f"git apply -v - <<'END_OF_TEST_PATCH'\n{test_patch}\nEND_OF_TEST_PATCH",
        f": '{START_MARKER}'",
        f"{repository.test} {shlex.join(_test_arguments(row['repo'].lower(), test_patch))}",
        f": '{END_MARKER}'",
    ]
    return "".join(f"{line}\n" for line in lines if line)


def before_tests(script: str, commands: str) -> str:
    """Return the eval script, with further commands just before its tests start."""
    line = script.rfind("\n", 0, script.rindex(START_MARKER)) + 1
    return script[:line] + commands + script[line:]


def _test_arguments(name: str, test_patch: str) -> list[str]:
    if name == "python/mypy":  # its tests are cases in data files, which -k selects by name
        return [" or ".join(re.findall(r"\[case ([^\]]+)\]", test_patch))]
    files = [path for path in files_after(test_patch) if not path.endswith(_DATA_SUFFIXES)]
    return [django_module(path) for path in files] if name == "django/django" else files


def django_module(path: str) -> str:
    """Return the name by which Django's runner knows a file of tests."""
    return path.removeprefix("tests/").removesuffix(".py").replace("/", ".")
