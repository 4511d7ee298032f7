"""Runs a row's eval script, and has SWE-bench's own package read the log."""

import secrets
from importlib import metadata
from typing import Any

from rlx.envs.swe.checkout import DISK_REMEDY
from rlx.envs.swe.instance import Instance
from rlx.envs.swe.must_fail import MustFailTests
from rlx.envs.swe.results import SuiteResult
from rlx.errors import UserError, suggest
from rlx.process.pool import KillablePool
from rlx.sandbox.workspace import File, Workspace

_MAX_LOG_BYTES = 2**25
_PARSE_SECONDS = 120.0
# Without an index pip fails at once, where it would retry a network that is not there. Django's scripts choose a
# locale that may not exist, and pytest's own tests need Python to write bytecode.
_VARIABLES = (
    "export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONIOENCODING=utf8; unset PYTHONDONTWRITEBYTECODE"
)
_WITHOUT_IMAGE = 'export PYTHONPATH="$PWD:$PWD/src"'  # only an image has the repository installed


def require_swebench() -> None:
    """This does not import the package, so that a dry run stays quick."""
    remedy = "Run `make install EXTRAS=swe`, or `pip install 'swebench>=5.0.2,<6'`."
    try:
        version = metadata.version("swebench")
    except metadata.PackageNotFoundError:
        raise UserError(f"Rows of SWE-bench and SWE-Gym are graded by the swebench package. {remedy}") from None
    if not version.startswith("5."):
        raise UserError(f"env=swe needs version 5 of the swebench package, and finds {version}. {remedy}")


def _harness() -> Any:
    from rlx.envs.swe.harness import Harness

    return Harness()


class ScriptRunner:
    """The runner executes a row's eval script in a sandbox, and has the swebench package read its log."""

    def __init__(self) -> None:
        self._harness = KillablePool("SWE-bench grader", _harness, 2, _PARSE_SECONDS, by_processor_time=True)

    async def check_log_parser(self, name: str) -> None:
        if name not in (known := await self._harness.call("log_parsers")):
            raise ValueError(f"swebench has no log_parser {name}. {suggest(name, known)}")

    async def run(
        self, instance: Instance, sandbox: Workspace, timeout: float, must_fail: MustFailTests | None
    ) -> SuiteResult:
        """`sandbox` holds the changed code. The script applies the test patch."""
        script = await self._harness.call("script", instance)
        if must_fail:
            script = must_fail.added_to(script)
        path = f".rlx.{secrets.token_hex(8)}.sh"
        await sandbox.write({path: File(f"rm {path}\n{script}".encode())})  # the tested code must not read it
        variables = _VARIABLES if instance.image else f"{_VARIABLES}; {_WITHOUT_IMAGE}"
        output = await sandbox.shell(f"{variables}; bash {path}", timeout, _MAX_LOG_BYTES)
        if output.status is None:
            return SuiteResult(str(output)[-2000:])
        try:
            result = await self._harness.call("judge", instance, output.text, must_fail.names if must_fail else {})
        except TimeoutError:
            return SuiteResult(f"SWE-bench's parser did not get through the log in {_PARSE_SECONDS:.0f} s.")
        if not result.resolved and "No space left on device" in output.text:  # the results cannot be trusted
            return SuiteResult(f"{result.output}\nThe sandbox's disk was full. {DISK_REMEDY}")
        return result

    async def close(self) -> None:
        await self._harness.close()
