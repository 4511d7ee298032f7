"""Runs a check in a process of its own, so that a crash or a hang becomes a finding.

An engine's virtualenv runs this module too, so it imports only Python's own library.
"""

import contextlib
import dataclasses
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rlx.doctor.finding import REPORT_IT, Finding
from rlx.errors import RunError
from rlx.process.link import Launch

_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1", "TRTLLM_NO_USAGE_STATS": "1"}
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the model is tiny, and checks run side by side
_OUTPUT_KEPT = 6000  # characters


def in_child(
    check: str, *arguments: str, seconds: float, python: str | None = None, remedy: str = REPORT_IT
) -> Finding:
    """Runs `check`, which is MODULE:FUNCTION, in an empty folder. `remedy` is for a crash or a hang."""
    with tempfile.TemporaryDirectory(prefix="rlx-doctor-") as folder:
        finding_file, log = Path(folder, "finding.json"), Path(folder, "output.log")
        with log.open("w") as output:
            process = subprocess.Popen(
                [python or sys.executable, "-P", "-m", __spec__.name, str(finding_file), check, *arguments],
                cwd=folder,
                env=Launch(check, python, _OFFLINE | _ONE_THREAD).environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            ending = f"It ended with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            ending = f"It did not finish in {seconds:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # compilers may have outlived it
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        text = log.read_text(errors="replace").strip()[-_OUTPUT_KEPT:]
        if finding_file.exists():
            finding = Finding(**json.loads(finding_file.read_text()))
        else:
            last_line = text.rpartition("\n")[2]
            finding = Finding("failed", f"{ending}: {last_line:.300}" if last_line else ending, remedy)
    if finding.status == "failed":
        return dataclasses.replace(finding, details=finding.details | {"output": text})
    return finding


def _run_check(path: str, check: str, *arguments: str) -> None:
    try:
        finding = pkgutil.resolve_name(check)(*arguments)
    except RunError as error:
        finding = Finding.of_error("failed", error)
    Path(path).write_text(json.dumps(dataclasses.asdict(finding)))


if __name__ == "__main__":
    _run_check(*sys.argv[1:])
