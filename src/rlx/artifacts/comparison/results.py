"""The results of evaluations, by benchmark, and by step for the checkpoints of a run."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlx.artifacts.comparison.intervals import Estimate
from rlx.artifacts.comparison.runs import StoredRun
from rlx.artifacts.comparison.table import Table, counted
from rlx.artifacts.ranking import left_out_of
from rlx.records import Metrics

ALL = "all"  # the subset that holds every prompt


def results_of(row: Metrics) -> dict[str, dict[str, Estimate]]:
    """Return an evaluation's figures by subset and by name, such as ["benchmark/aime"]["pass@8"]."""
    results: dict[str, dict[str, Estimate]] = {}
    for metric, value in row.items():
        if f"{metric}_low" in row:
            subset, _, name = metric.removeprefix("val/").rpartition("/")
            results.setdefault(subset or ALL, {})[name] = Estimate(value, row[f"{metric}_low"], row[f"{metric}_high"])
    return {subset: results[subset] for subset in worth_showing(list(results))}


def worth_showing(subsets: Sequence[str]) -> list[str]:
    """Drop a lone environment, whose figures are the totals."""
    envs = [subset for subset in subsets if subset.startswith("env/")]
    return [subset for subset in subsets if len(envs) > 1 or subset not in envs]


def subset_label(subset: str) -> str:
    return subset.removeprefix("benchmark/")


def figure_names(evaluations: Sequence[StoredRun]) -> list[str]:
    """Return reward, then pass@k and cons@k in the order of k."""
    names = {name for run in evaluations for figures in results_of(run.last_row).values() for name in figures}
    return sorted(names, key=lambda name: (name != "reward", name.startswith("cons"), len(name), name))


def checkpoint_series(evaluations: Sequence[StoredRun]) -> list[list[StoredRun]]:
    """Return each set of two or more evaluations that played one run's checkpoints, in the order of the steps."""
    candidates: list[list[StoredRun]] = []
    for run in (run for run in evaluations if run.checkpoint_step is not None):
        if same := next((series for series in candidates if _continues(series, run)), None):
            same.append(run)
        else:
            candidates.append([run])
    return [sorted(series, key=lambda run: run.checkpoint_step or 0) for series in candidates if len(series) > 1]


def _continues(series: Sequence[StoredRun], run: StoredRun) -> bool:
    if any(run.checkpoint_step == other.checkpoint_step for other in series):
        return False
    first = series[0]
    if all(re.fullmatch(r"step_\d+", each.folder.path.name) for each in (first, run)):
        return first.folder.path.parent == run.folder.path.parent
    is_same_run = Path(first.config["model.name"]).parent == Path(run.config["model.name"]).parent
    return is_same_run and run.has_settings_of(first, ["model.name"])


def series_name(series: Sequence[StoredRun]) -> str:
    return str(Path(series[-1].config["model.name"]).parent)


def result_tables(evaluations: Sequence[StoredRun]) -> list[Table]:
    """Return a table for each run's checkpoints, and one for all other evaluations."""
    all_series = checkpoint_series(evaluations)
    tables = [
        _table(f"Results by step of {series_name(series)}", "step", {run: str(run.checkpoint_step) for run in series})
        for series in all_series
    ]
    if others := {run: run.name for run in evaluations if not any(run in series for series in all_series)}:
        tables.append(_table("Results", "evaluation", others))
    return tables


def _table(title: str, label_header: str, labels: dict[StoredRun, str]) -> Table:
    results = {run: results_of(run.last_row) for run in labels}
    names = figure_names(list(labels))
    rows = []
    for subset in dict.fromkeys(subset for by_subset in results.values() for subset in by_subset):
        for run, label in labels.items():
            if figures := results[run].get(subset):
                cells = [figures[name].text() if name in figures else "" for name in names]
                rows.append([subset_label(subset), label if run.is_finished else f"{label} (partial)", *cells])
    levels = " or ".join(dict.fromkeys(f"{100 * run.config['algorithm.confidence']:g}%" for run in labels))
    counts = " or ".join(dict.fromkeys(f"{run.last_row.get('val/prompts', 0):.0f}" for run in labels))
    notes = [f"Means over {counts} prompts in all, with {levels} intervals over the choice of prompts."]
    caveats = defaultdict(list)
    for run in labels:
        for caveat in _caveats(run):
            caveats[caveat].append(run.name)
    notes += [f"{', '.join(runs)}: {caveat}." for caveat, runs in caveats.items()]
    return Table(title, ["benchmark", label_header, *names], rows, notes)


def _caveats(run: StoredRun) -> Iterator[str]:
    row = run.last_row
    if not run.is_finished:
        yield f"{run.state}, so this covers only the first {counted(int(row.get('val/prompts', 0)), 'prompt')}"
    if count := int(row.get("val/too_long_prompts", 0)):
        yield f"{counted(count, 'prompt')} left out as too long"
    if left_out := left_out_of(row, "val/reward"):
        floor = (
            f"; counted as wrong, they make the reward {row['val/reward_floor']:.3f}"
            if "val/reward_floor" in row
            else ""
        )
        yield f"{left_out} left out{floor}"
    if share := row.get("val/truncated"):
        yield f"{share:.0%} of the answers were cut off at a limit"
