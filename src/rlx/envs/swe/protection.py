"""Decides which of the model's changes reach the sandbox of the tests."""

import re
from pathlib import PurePosixPath

from rlx.envs.swe.instance import Instance, files_of
from rlx.envs.swe.patches import touched_files
from rlx.sandbox.workspace import Changes

# Tests, and whatever pytest or Python would load without being asked. django/test/ is a part of Django's product.
_PROTECTED = re.compile(
    r"(.*/)?(tests/.*|(?<!^django/)test/.*|test_[^/]*\.py|[^/]*_test\.py|conftest\.py|\.?pytest\.(ini|toml)|tox\.ini"
    r"|setup\.cfg|pyproject\.toml|(site|user)customize\.py|[^/]*\.(pth|pyc)|[^/]*\.(dist|egg)-info/.*)",
    re.DOTALL,
)
# What an eval script runs besides: the build, the repositories' own runners, and modules that would shadow its tools.
_RUN_BY_SCRIPTS = re.compile(
    r"setup\.py|Makefile|(testing|test-data)/.*|bin/(test|get_sympy\.py)|(.*/)?runtests\.py|django/test/runner\.py"
    r"|sympy/(testing|utilities)/pytest\.py|(pytest|pluggy|unittest|tox|pip|setuptools)(\.py|/.*)?",
    re.DOTALL,
)


def permitted(instance: Instance, changes: Changes) -> Changes:
    """Return the changes that reach the tests.

    A file that the reference patch changes is open to the model too, unless it holds the row's tests.
    """
    tests = files_of(instance.tests) | touched_files(instance.test_patch)
    needed = touched_files(instance.patch)
    links = {path for path, file in changes.items() if file and file.kind == "link"}

    def may_change(path: str) -> bool:
        plain = PurePosixPath(path)
        if plain.is_absolute() or str(plain) != path or {"..", ".git", "__pycache__"} & set(plain.parts):
            return False
        behind_link = changes[path] is not None and any(str(parent) in links for parent in plain.parents)
        if behind_link or path in tests:
            return False
        is_protected = _PROTECTED.fullmatch(path) or (instance.eval_script and _RUN_BY_SCRIPTS.fullmatch(path))
        return path in needed or not is_protected

    return {path: file for path, file in changes.items() if may_change(path)}
