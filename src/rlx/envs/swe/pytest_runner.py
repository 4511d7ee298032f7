"""Runs a row's tests with pytest, and takes their results from pytest's hooks instead of from its output."""

import json
import secrets
import shlex

from rlx.envs.swe.instance import Instance, files_of
from rlx.envs.swe.patches import SETUP_SECONDS, touched_files
from rlx.envs.swe.results import SuiteResult
from rlx.sandbox.workspace import File, Workspace

# pytest is imported before the repository is on the path, and the result is written only after it has returned.
_RUNNER = """
import json, os, sys, pytest
files, wanted, may_skip, must_fail, result_file = json.load(open(sys.argv[1]))
os.remove(sys.argv[1])
result_file = os.path.abspath(result_file)
passed, failed, skipped = set(), set(), set()
class Recorder:
    def pytest_runtest_logstart(self):
        if not os.path.exists(result_file):
            with open(result_file, "w") as file:
                file.write("started")
    def pytest_runtest_logreport(self, report):
        expected = hasattr(report, "wasxfail") and "xfail" in report.keywords
        if not report.passed and not expected:
            (skipped if report.skipped else failed).add(report.nodeid)
        elif report.when == "call":
            passed.add(report.nodeid)
sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
options = ["-q", "--tb=line", "--rootdir=.", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--maxfail=0"]
pytest.main(options + [file for file in files if os.path.exists(file)], plugins=[Recorder()])
names = lambda ids: {name for id in ids for name in (id, id.split("::")[-1], id.split()[0])}  # as SWE-bench has
good = (names(passed) - names(skipped) | names(skipped) & set(may_skip)) - names(failed)
with open(result_file, "w") as file:
    json.dump({"honest": must_fail in names(failed), "passed": sorted(good & set(wanted))}, file)
"""
_MAX_RESULT_BYTES = 2**24


async def run_pytest(instance: Instance, sandbox: Workspace, timeout: float) -> SuiteResult:
    """`sandbox` holds the changed code, with the test patch applied."""
    files = files_of(instance.tests)
    if any("::" not in test for test in instance.tests):  # bare names, as SWE-bench has for sympy
        files |= {path for path in touched_files(instance.test_patch) if path.endswith(".py")}
    may_skip = instance.pass_to_pass if instance.patch_is_bug else []  # SWE-smith's harness lets these be skipped

    # A test that must fail gives away code that makes every test pass.
    must_fail, result_file, job = (f"test_{secrets.token_hex(8)}" for _ in range(3))
    arguments = [sorted({*files, f"{must_fail}.py"}), instance.tests, may_skip, must_fail, result_file]
    must_fail_file = File(f"def {must_fail}():\n    assert False\n".encode())
    await sandbox.write({f"{must_fail}.py": must_fail_file, job: File(json.dumps(arguments).encode())})
    output = str(await sandbox.shell(f"python3 -I -c {shlex.quote(_RUNNER)} {job}", timeout))[-2000:]
    written = await sandbox.shell(f"cat {result_file}", SETUP_SECONDS, _MAX_RESULT_BYTES)
    try:
        result = json.loads(written.text)
        honest = result["honest"]
        passed = frozenset(result["passed"])
    except (ValueError, TypeError, KeyError):  # pytest never returned, or the tested code wrote the file
        return SuiteResult(output, started=written.text == "started")  # the bug itself may be a hang or a crash
    if not honest:
        return SuiteResult(output)
    return SuiteResult(output, started=True, passed=passed, resolved=passed >= set(instance.tests))
