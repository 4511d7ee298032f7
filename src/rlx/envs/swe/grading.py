"""Judges the model's changes in a sandbox that it never touched, with tests that it never saw."""

import json
import re
import secrets
import shlex
from pathlib import PurePosixPath

from rlx.envs.swe.instance import Instance
from rlx.records import Reward
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.workspace import Workspace

# Tests, and whatever pytest or Python would load without being asked.
_PROTECTED = re.compile(
    r"(.*/)?(tests?/.*|test_[^/]*\.py|[^/]*_test\.py|conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg"
    r"|pyproject\.toml|(site|user)customize\.py|[^/]*\.(pth|pyc)|[^/]*\.(dist|egg)-info/.*)"
)
# pytest is imported before the repository is on the path, and the verdict is written only after it has returned.
_RUNNER = """
import json, os, sys, pytest
files, wanted, canary, verdict = json.load(open(sys.argv[1]))
os.remove(sys.argv[1])
passed, failed = set(), set()
class Recorder:
    def pytest_runtest_logreport(self, report):
        expected = hasattr(report, "wasxfail") and "xfail" in report.keywords
        if not report.passed and not expected:
            failed.add(report.nodeid)
        elif report.when == "call":
            passed.add(report.nodeid)
sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
options = ["-q", "--tb=line", "--rootdir=.", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--maxfail=0"]
pytest.main(options + [file for file in files if os.path.exists(file)], plugins=[Recorder()])
names = lambda ids: {name for id in ids for name in (id, id.split("::")[-1], id.split()[0])}  # as SWE-bench has
honest = canary in names(failed)
with open(verdict, "w") as file:
    json.dump({"honest": honest, "passed": sorted((names(passed) - names(failed)) & set(wanted))}, file)
"""


async def grade(instance: Instance, changes: dict[str, bytes | None], sandbox: Workspace, timeout: float) -> Reward:
    """`sandbox` is new, and holds the code at its base commit."""
    wanted = [*instance.fail_to_pass, *instance.pass_to_pass]
    files = {test.partition("::")[0] for test in wanted if "::" in test}
    if any("::" not in test for test in wanted):  # bare names, as SWE-bench has for sympy
        files |= {path for path in instance.patched_files if path.endswith(".py")}
    protected = files | instance.patched_files
    kept = {path: data for path, data in changes.items() if path not in protected and _may_change(path)}
    info = {"changed": sorted(kept)[:100], "ignored": sorted(changes.keys() - kept.keys())[:100]}

    # A test that must fail gives away code that makes every test pass.
    canary, verdict, job = (f"test_{secrets.token_hex(8)}" for _ in range(3))
    await _apply_test_patch(instance, sandbox)
    try:
        arguments = [sorted({*files, f"{canary}.py"}), wanted, canary, verdict]
        extras = {f"{canary}.py": f"def {canary}():\n    assert False\n".encode(), job: json.dumps(arguments).encode()}
        await sandbox.write(kept | extras)
        await sandbox.mark()
        output = await sandbox.shell(f"python3 -I -c {shlex.quote(_RUNNER)} {job}", timeout)
        result = json.loads((await sandbox.changes()).get(verdict) or "{}")
    except (SandboxLostError, ValueError) as error:
        return Reward(0.0, {"fail_to_pass": 0.0}, info | {"tests": f"The tests broke their sandbox: {error}"})
    passed = set(result["passed"]) if isinstance(result, dict) and result.get("honest") else set()
    share = sum(test in passed for test in instance.fail_to_pass) / len(instance.fail_to_pass)
    info |= {"not_passed": [test for test in wanted if test not in passed][:100]}
    return Reward(float(passed >= set(wanted)), {"fail_to_pass": share}, info | {"tests": str(output)[-2000:]})


def _may_change(path: str) -> bool:
    plain = PurePosixPath(path)
    inside = not plain.is_absolute() and not {"..", ".git", "__pycache__"} & set(plain.parts) and str(plain) == path
    return inside and not _PROTECTED.fullmatch(path)


async def _apply_test_patch(instance: Instance, sandbox: Workspace) -> None:
    if not instance.test_patch.strip():
        return
    await sandbox.write({".rlx.patch": instance.test_patch.rstrip("\n").encode() + b"\n"})
    output = await sandbox.shell("git -c safe.directory='*' apply .rlx.patch && rm .rlx.patch")
    if output.status != 0:  # the task's fault, so not a wrong answer
        raise RuntimeError(f"the row's test_patch does not apply: {output}")
