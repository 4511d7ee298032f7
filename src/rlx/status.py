"""`python -m rlx.status DIR` shows a run, or each member of a sweep, as a row of a table, and compares them."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from rlx.artifacts.comparison.paired import comparisons, paired_table
from rlx.artifacts.comparison.results import result_tables
from rlx.artifacts.comparison.runs import StoredRun, in_default_order, run_names
from rlx.artifacts.comparison.seeds import seed_groups, seed_table
from rlx.artifacts.comparison.table import Table
from rlx.artifacts.diagnosis import diagnosis
from rlx.artifacts.ranking import left_out_of, rank_of
from rlx.artifacts.run_folder import RunFolder, find_runs
from rlx.cluster.slurm.commands import is_active, job_field, slurm
from rlx.cluster.slurm.job import JobRecord
from rlx.config.identity import differing_keys
from rlx.config.schema import flatten
from rlx.config.upgrades import with_current_paths
from rlx.config.variables import with_plain_values
from rlx.errors import RunError, UserError, exit_on_error
from rlx.text import one_line, printable

_LONGEST_CELL = 200


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rlx.status", description="Shows a run or a sweep as a table.")
    parser.add_argument("folders", nargs="+", type=Path, help="each a run's folder, or one that holds several")
    roots: list[Path] = parser.parse_args().folders
    with exit_on_error():
        paths = list({path.resolve(): path for root in roots for path in _runs(root)}.values())
        names = dict(zip(paths, run_names(paths), strict=True))
        started = {path: StoredRun.read(names[path], RunFolder(path)) for path in paths if RunFolder(path).has_started}
        diagnoses = [
            (f"{run.name}: " if len(paths) > 1 else "") + diagnosis(run.collapse, run.folder)
            for run in started.values()
            if run.collapse
        ]
        tables = [_run_table(names, started), *_comparisons(list(started.values()))]
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for text in diagnoses:
        console.print(Text(printable(text)), end="\n\n", soft_wrap=True)
    for table in tables:
        _show(console, table)


def _runs(root: Path) -> list[Path]:
    if runs := find_runs(root, _is_run):
        return in_default_order(runs)
    raise UserError(f"{root} is no run, and holds none. Name a run.dir, such as a folder under runs/.")


def _run_table(names: dict[Path, str], started: dict[Path, StoredRun]) -> Table:
    configs, cells = zip(*map(_describe, names), strict=True)
    differing = differing_keys(configs)
    best = f"best {' or '.join(dict.fromkeys(config['checkpoint.metric'] for config in configs))}"
    rows = []
    for path, config, (state, *others) in zip(names, configs, cells, strict=True):
        if path in started and (collapse := started[path].collapse):
            state = f"collapsed at step {collapse.step}, {state}"
        labels = [str(config.get(key)) for key in differing] or [names[path]]
        rows.append([*labels, state, *others])
    notes = [f"{names[path]} has not started, and counts in no mean." for path in names if path not in started]
    return Table(
        "", [*(differing or ["run"]), "state", "step", best], rows, notes if seed_groups([*started.values()]) else []
    )


def _comparisons(runs: Sequence[StoredRun]) -> list[Table]:
    groups, evaluations = seed_groups(runs), [run for run in runs if run.is_evaluation]
    over_seeds = [seed_table(groups)] if groups else []
    return [*over_seeds, *result_tables(evaluations), *map(paired_table, comparisons(evaluations))]


def _show(console: Console, table: Table) -> None:
    if table.title:
        console.print(Text(f"\n{one_line(table.title)}", style="bold"))
    if table.rows:
        columns = (Column(_cell(header), overflow="fold") for header in table.headers)
        drawn = RichTable(*columns, box=box.SIMPLE_HEAD, show_edge=False)
        for row in table.rows:
            drawn.add_row(*map(_cell, row))
        console.print(drawn)
    for note in table.notes:
        console.print(Text(one_line(note)), soft_wrap=True)


def _cell(text: str) -> Text:
    return Text(one_line(text, _LONGEST_CELL))


def _is_run(path: Path) -> bool:
    return RunFolder(path).has_started or bool(JobRecord(path).read())


def _describe(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return a run's flat config, and its cells for state, step and best metric."""
    folder = RunFolder(path)
    job = JobRecord(path).read()
    saved = path / "config.yaml"
    if job and saved.exists() and saved.stat().st_mtime > (JobRecord(path).folder / "job.json").stat().st_mtime:
        job.pop("error", None)  # the run has started again since
        del job["config"]
    submitted = with_plain_values(job.get("config", {}), job.get("from_variables", {}))
    config = flatten(with_current_paths(submitted)) if submitted else folder.saved_config
    metrics = list(folder.metrics)
    name, mode = config["checkpoint.metric"], config["checkpoint.mode"]
    candidates = metrics[-1:] if metrics and "val/prompts" in metrics[-1] else metrics  # an evaluation's rows add up
    best = max((row for row in candidates if name in row), key=lambda row: rank_of(row, name, mode), default=None)
    without = f", without {left_out}" if best and (left_out := left_out_of(best, name)) else ""
    at_step = f" at step {best['step']}" if best and "val/prompts" not in best else ""
    return config, [
        _state(folder, job, config["run.steps"]),
        f"{metrics[-1]['step'] if metrics else 0}/{config['run.steps']}",
        f"{best[name]:.3f}{at_step}{without}" if best else "",
    ]


def _state(folder: RunFolder, job: dict[str, Any], steps: int) -> str:
    if folder.is_finished(steps):
        return "finished"
    state = _slurm_state(job["id"]) if "id" in job else ""
    if state is None and not folder.is_in_use():
        return f"unknown (job {job['id']}: Slurm does not answer)"
    if state and is_active(state):
        return f"{'queued' if state == 'PENDING' else 'running'} (job {job['id']})"
    if folder.is_in_use():
        return "running"
    if error := folder.manifest.get("error") or job.get("error"):
        return f"failed: {error:.60}"
    return "failed" if state in ("FAILED", "OUT_OF_MEMORY", "NODE_FAIL", "TIMEOUT") else "stopped"


def _slurm_state(job: str) -> str | None:
    try:
        state = job_field(job, "%T", tries=1)
    except RunError:
        return None
    with contextlib.suppress(RunError):  # the queue forgets a job within minutes, and not every site keeps accounts
        state = state or slurm(
            "sacct", "--noheader", "--allocations", "--parsable2", "--format=state", f"--jobs={job}", tries=1
        )
    return state.partition(" ")[0]


if __name__ == "__main__":
    main()
