"""The driver's benchmark has an engine and a policy of its own, which must keep up with the real interfaces."""

import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.matrix
def test_the_drivers_benchmark_runs():
    command = [sys.executable, "-m", "scripts.bench.driver", "--episodes=16", "--turns=3", "--ranks=2"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    assert (result.returncode, "Traceback" in result.stderr) == (0, False), result.stderr
    assert result.stdout.startswith("16 episodes of 3 turns, ")
