"""Calls SWE-bench's parsers and grading. They run in a worker process, for two reasons.

Their patterns can take minutes on a long line that the model's code printed, and importing them loads any .env file
into the environment.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from swebench.harness.grading import get_eval_report, get_logs_eval
from swebench.harness.log_parsers import PARSER_REGISTRY
from swebench.harness.utils import make_test_spec

from rlx.envs.swe.instance import Instance
from rlx.envs.swe.repositories import END_MARKER, START_MARKER, before_tests
from rlx.envs.swe.results import SuiteResult

_FAILED = ("FAILED", "ERROR")
_MAY_REPORT_FAILURE = re.compile(r"FAIL|ERROR| [FE]\s*$")
_GIT_APPLY_FAILED = re.compile(
    r"^error: .*(patch does not apply|already exists in working directory|corrupt patch).*", re.M
)
_PATCH_APPLIED = re.compile(r"^(patching file |Applied patch .* cleanly)", re.M)
_EXITS_ON_ERROR = re.compile(r"\bset -\w*e|\berrexit\b")


class Harness:
    """This is the swebench package as a worker process holds it."""

    def log_parsers(self) -> list[str]:
        return list(PARSER_REGISTRY)

    def script(self, instance: Instance) -> str:
        """Return the row's script as SWE-bench runs it, which also records the exit status of the tests."""
        script = _test_spec(instance).eval_script
        # Otherwise a failing test would end the script before its second marker, and the log would not be read.
        return before_tests(script, "set +e\n") if _EXITS_ON_ERROR.search(script) else script

    def judge(self, instance: Instance, log: str, must_fail_names: dict[str, str]) -> SuiteResult:
        spec = _test_spec(instance)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "test_output.txt")
            path.write_text(log, errors="replace")
            try:
                statuses, _ = get_logs_eval(spec, str(path))
            except (LookupError, ValueError) as error:  # any line may be the model's, such as a bare "ERROR:"
                return SuiteResult(f"{log[-2000:]}\nSWE-bench's parser could not read this log: {error!r}")
            prediction = {"instance_id": spec.instance_id, "model_patch": ""}
            report = get_eval_report(spec, prediction, str(path), include_tests_status=True)[spec.instance_id]
        before, _, rest = log.partition(START_MARKER)
        tests_output = rest.partition(END_MARKER)[0]
        error_output = _GIT_APPLY_FAILED.search(before)
        if error_output and not _PATCH_APPLIED.search(
            before, error_output.end()
        ):  # the old tests ran, and may have passed
            return SuiteResult(f"The test patch does not apply: {error_output[0]}")
        passed = {test for group in report.get("tests_status", {}).values() for test in group["success"]}

        failed = [test for test, status in statuses.items() if status in _FAILED]
        signs = {
            f"A test {kind} that must fail was not reported as failed."
            for kind, name in must_fail_names.items()
            if not any(name in test for test in failed)
        }
        contradicted = passed & _ever_failed(spec, tests_output)
        signs |= {f"{test} was reported both as failed and as passed." for test in contradicted}
        output = (tests_output or log)[-2000:]
        return SuiteResult(output, bool(statuses), frozenset(passed), report["resolved"], frozenset(signs))


def _test_spec(instance: Instance) -> Any:
    assert instance.eval_script is not None
    return make_test_spec(
        dict.fromkeys(("instance_id", "image", "repo", "version"), "")
        | {
            "FAIL_TO_PASS": instance.fail_to_pass,
            "PASS_TO_PASS": instance.pass_to_pass,
            "eval_script": instance.eval_script.text,
            "log_parser": instance.eval_script.log_parser,
            "eval_type": "pass_and_fail",
        }
    )


def _ever_failed(spec: Any, output: str) -> set[str]:
    """A parser believes the last line about a test, so each line is read alone."""
    parse = PARSER_REGISTRY[spec.log_parser]
    lines = set(filter(_MAY_REPORT_FAILURE.search, re.split("[\r\n]", output)))
    return {test for line in lines for test, status in parse(line, spec).items() if status in _FAILED}
