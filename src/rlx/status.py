"""`python -m rlx.status DIR`: a run, or each member of a sweep, as a row of a table."""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.commands import is_active, job_field
from rlx.cluster.slurm.job import JobRecord
from rlx.config.schema import flatten
from rlx.errors import UserError, exit_on_error


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rlx.status", description="Shows a run or a sweep as a table.")
    parser.add_argument("folder", type=Path, help="a run's folder, or one that holds several")
    root = parser.parse_args().folder
    with exit_on_error():
        runs = [root] if _is_run(root) else [path for path in sorted(root.glob("*/")) if _is_run(path)]
        if not runs:
            raise UserError(f"{root} is no run, and holds none. Name a run.dir, such as a folder under runs/.")
        configs, rows = zip(*map(_describe, runs), strict=True)
    keys = dict.fromkeys(key for config in configs for key in config if key not in ("run.dir", "run.name"))
    differing = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    table = Table(*(differing or ["run"]), "state", "step", "best val/reward", box=box.SIMPLE_HEAD, show_edge=False)
    for path, config, row in zip(runs, configs, rows, strict=True):
        table.add_row(*map(Text, [*([str(config.get(key)) for key in differing] or [path.name]), *row]))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def _is_run(path: Path) -> bool:
    return ((path / "config.yaml").exists() and (path / "run.json").exists()) or bool(JobRecord(path).read())


def _describe(path: Path) -> tuple[dict[str, Any], list[str]]:
    folder, job, saved = RunFolder(path), JobRecord(path).read(), path / "config.yaml"
    if job and saved.exists() and saved.stat().st_mtime > (JobRecord(path).folder / "job.json").stat().st_mtime:
        job.pop("error", None)  # the run has started again since
        del job["config"]
    config = flatten(job.get("config") or yaml.safe_load(saved.read_text()))
    metrics = list(folder.metrics)
    validated = [row for row in metrics if "val/reward" in row]
    best = max(validated, key=lambda row: row["val/reward"], default=None)
    return config, [
        _state(folder, job, config["run.steps"]),
        f"{metrics[-1]['step'] if metrics else 0}/{config['run.steps']}",
        f"{best['val/reward']:.3f} at step {best['step']}" if best else "",
    ]


def _state(folder: RunFolder, job: dict[str, Any], steps: int) -> str:
    if folder.is_finished(steps):
        return "finished"
    slurm = job_field(job["id"], "%T") if "id" in job and shutil.which("squeue") else ""
    if is_active(slurm):
        return f"{'queued' if slurm == 'PENDING' else 'running'} (job {job['id']})"
    if folder.is_in_use():
        return "running"
    if error := folder.manifest.get("error") or job.get("error"):
        return f"failed: {error:.60}"
    return "failed" if slurm in ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "TIMEOUT") else "stopped"


if __name__ == "__main__":
    main()
