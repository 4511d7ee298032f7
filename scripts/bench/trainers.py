"""Runs rlx or TRL in a fresh process, and reads what it measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Command = Callable[[Path], list[str]]  # from the folder that the run writes to


@dataclass(frozen=True)
class Run:
    """This is what was measured of one run."""

    rows: list[dict[str, float]]  # its metrics
    seconds: float
    peak_gb: float  # of the GPU's memory if there is one

    def total(self, name: str) -> float:
        """The sum of a metric over all steps but the first, which pays for warming up."""
        return sum(row[name] for row in self.rows[1:])

    @property
    def speed(self) -> float:
        return self.total("tokens/generated") / self.total("time/step")


def rlx(*arguments: str) -> Command:
    return lambda output: [sys.executable, "-m", "rlx", *arguments, "checkpoint.every=0", f"run.dir={output}"]


def trl(**settings: Any) -> Command:
    return lambda output: [sys.executable, "train_trl.py", json.dumps(settings | {"output": output}, default=str)]


def _free_on_gpu() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def measure(command: Command, until: Callable[[list[dict[str, float]]], bool] | None = None) -> Run:
    """Runs the command. `until` ends it as soon as its metrics satisfy that."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        metrics = Path(folder, "run/metrics.jsonl")
        start = time.monotonic()

        def rows() -> list[dict[str, float]]:
            return [json.loads(line) for line in metrics.read_text().split("\n")[:-1]] if metrics.exists() else []

        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
        free = least_free = _free_on_gpu()
        process = subprocess.Popen(
            command(metrics.parent), cwd=Path(__file__).parent, env=environment, stdout=log, stderr=log
        )
        reached = False
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.2)
            least_free = min(least_free, _free_on_gpu())
            if reached := bool(until and until(rows())):
                os.kill(process.pid, 9)
        _, process.returncode, usage = ended
        if process.returncode and not reached:
            sys.exit(f"{' '.join(process.args)} failed:\n{Path(log.name).read_text()}")
        peak = free - least_free if free else usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(rows(), time.monotonic() - start, peak / 1e9)
