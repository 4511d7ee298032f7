"""Runs a row's tests with pytest, and takes their results from pytest's hooks instead of from its output."""

import json
import secrets
import shlex

from rlx.envs.swe.instance import Instance, files_of
from rlx.envs.swe.patches import SETUP_SECONDS, touched_files
from rlx.envs.swe.verdict import Verdict
from rlx.sandbox.workspace import File, Workspace

# pytest is imported before the repository is on the path, and the verdict is written only after it has returned.
_RUNNER = """
import json, os, sys, pytest
files, wanted, may_skip, canary, verdict = json.load(open(sys.argv[1]))
os.remove(sys.argv[1])
verdict = os.path.abspath(verdict)
passed, failed, skipped = set(), set(), set()
class Recorder:
    def pytest_runtest_logstart(self):
        if not os.path.exists(verdict):
            with open(verdict, "w") as file:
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
with open(verdict, "w") as file:
    json.dump({"honest": canary in names(failed), "passed": sorted(good & set(wanted))}, file)
"""
_MAX_VERDICT_BYTES = 2**24


async def run_pytest(instance: Instance, sandbox: Workspace, timeout: float) -> Verdict:
    """`sandbox` holds the changed code, with the test patch applied."""
    files = files_of(instance.tests)
    if any("::" not in test for test in instance.tests):  # bare names, as SWE-bench has for sympy
        files |= {path for path in touched_files(instance.test_patch) if path.endswith(".py")}
    may_skip = instance.pass_to_pass if instance.patch_is_bug else []  # SWE-smith's harness lets these be skipped

    # A test that must fail gives away code that makes every test pass.
    canary, verdict, job = (f"test_{secrets.token_hex(8)}" for _ in range(3))
    arguments = [sorted({*files, f"{canary}.py"}), instance.tests, may_skip, canary, verdict]
    canary_file = File(f"def {canary}():\n    assert False\n".encode())
    await sandbox.write({f"{canary}.py": canary_file, job: File(json.dumps(arguments).encode())})
    output = str(await sandbox.shell(f"python3 -I -c {shlex.quote(_RUNNER)} {job}", timeout))[-2000:]
    written = await sandbox.shell(f"cat {verdict}", SETUP_SECONDS, _MAX_VERDICT_BYTES)
    try:
        result = json.loads(written.text)
        honest, passed = result["honest"], frozenset(result["passed"])
    except (ValueError, TypeError, KeyError):  # pytest never returned, or the tested code wrote the file
        return Verdict(output, started=written.text == "started")  # the bug itself may be a hang or a crash
    if not honest:
        return Verdict(output)
    return Verdict(output, started=True, passed=passed, resolved=passed >= set(instance.tests))
