"""What the page shows, cut down so that its size does not grow with a run's length or a sweep's width."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rlx.artifacts import health
from rlx.artifacts.comparison.intervals import Estimate, estimate
from rlx.artifacts.comparison.paired import comparisons, paired_table
from rlx.artifacts.comparison.results import (
    checkpoint_series,
    figure_names,
    result_tables,
    results_of,
    series_name,
    subset_label,
)
from rlx.artifacts.comparison.runs import StoredRun
from rlx.artifacts.comparison.seeds import SeedGroup, seed_groups, seed_table
from rlx.artifacts.diagnosis import diagnosis
from rlx.artifacts.report.examples import changed_prompts, evaluation_rollouts, thinning_note, training_rollouts
from rlx.artifacts.run_folder import RunFolder
from rlx.config.identity import differing_keys
from rlx.records import Metrics

_POINTS, _POINTS_IN_ALL = 400, 80_000  # of one curve, and of the page
_WINDOW = 50  # steps at most that the warnings look at

Series = dict[str, dict[int, float]]  # by metric and step


def content(folders: Mapping[str, RunFolder]) -> dict[str, Any]:
    runs = [StoredRun.read(name, folder) for name, folder in folders.items()]
    keys = differing_keys([run.config for run in runs])
    groups = seed_groups(runs)
    evaluations = [run for run in runs if run.is_evaluation]
    paired = list(comparisons(evaluations))
    return {
        "keys": keys,
        "runs": [{"settings": [str(run.config.get(key, "")) for key in keys], **_run(run, len(runs))} for run in runs],
        "seed_table": asdict(seed_table(groups)) if groups else None,
        "groups": [_group(group, runs) for group in groups],
        "results": [asdict(table) for table in result_tables(evaluations)],
        "by_step": list(_charts_by_step(evaluations)),
        "by_benchmark": list(_charts_by_benchmark(evaluations, runs)),
        "comparisons": [{"table": asdict(paired_table(each)), **changed_prompts(each, len(paired))} for each in paired],
    }


def _run(run: StoredRun, runs: int) -> dict[str, Any]:
    rows = list(run.folder.metrics)
    series = _series(rows)
    metric = run.config["checkpoint.metric"]
    values = list(series.get(metric, {}).values())
    progress = f"step {run.step} of {run.config['run.steps']}, {run.state}"
    warnings = [f"The run failed: {run.error}"] if run.error else []
    if run.is_evaluation:  # its rows add up, so only the last one counts, and they make no curve
        progress = f"{run.last_row.get('val/prompts', 0):.0f} prompts, {run.state}"
        ends, curves = values[-1:], {}
    else:
        ends, curves = values[:1] + values[1:][-1:], series
        warnings += _warnings([row for row in rows if row["step"]], has_collapsed=bool(run.collapse))
    points = _points(runs, len(series))
    return {
        "name": run.name,
        "model": run.config["model.name"],
        "is_evaluation": run.is_evaluation,
        "progress": f"collapsed at step {run.collapse.step}; {progress}" if run.collapse else progress,
        "collapse": {"step": run.collapse.step, "text": diagnosis(run.collapse, run.folder)} if run.collapse else None,
        "primary_metric": metric,
        "warnings": warnings,
        "curves": {name: _thinned(curve, points) for name, curve in curves.items()},
        "ends": ends,
        "seconds": {name: sum(curve.values()) for name, curve in series.items() if name.startswith("time/")},
        "thinning": thinning_note(run),
        "rollouts": list(evaluation_rollouts(run, runs) if run.is_evaluation else training_rollouts(run.folder, runs)),
    }


def _series(rows: Sequence[Metrics]) -> Series:
    series: Series = defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            if name != "step" and math.isfinite(value):
                series[name][int(row["step"])] = value
    return series


def _points(runs: int, metrics: int) -> int:
    return max(min(_POINTS, _POINTS_IN_ALL // runs // max(metrics, 1)), 2)


def _warnings(rows: list[Metrics], has_collapsed: bool) -> list[str]:
    window = min(max(health.WINDOW, len(rows) // 10), _WINDOW)
    symptoms = health.symptoms(rows[0], rows[-window:]) if rows else ()
    return [message for symptom, message in symptoms if not has_collapsed or symptom in health.APART_FROM_A_COLLAPSE]


def _thinned(curve: Mapping[int, float], points: int) -> dict[str, list[float]]:
    """Return the curve with at most so many points, each the mean over a window of steps."""
    steps, size = list(curve), math.ceil(len(curve) / points)
    windows = [steps[start : start + size] for start in range(0, len(steps), size)]
    return {
        "x": [window[-1] for window in windows],
        "y": [_rounded(fmean(curve[step] for step in window)) for window in windows],
    }


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _group(group: SeedGroup, runs: Sequence[StoredRun]) -> dict[str, Any]:
    """A group's curve covers the steps that all its drawn runs have, so that every point is of the same seeds."""
    drawn = [run for run in group.drawn if not run.is_evaluation]
    all_series = [_series(list(run.folder.metrics)) for run in drawn]
    curves = {}
    for name in all_series[0] if all_series else ():
        by_seed = [series.get(name, {}) for series in all_series]
        if steps := [step for step in by_seed[0] if all(step in curve for curve in by_seed)]:
            points = _points(len(runs), len(all_series[0]))
            thinned = [_thinned({step: curve[step] for step in steps}, points) for curve in by_seed]
            means = [estimate(values) for values in zip(*(curve["y"] for curve in thinned), strict=True)]
            curves[name] = {"x": thinned[0]["x"], **_columns(means)}
    return {
        "name": group.name,
        "runs": [runs.index(run) for run in group.runs],
        "drawn": [runs.index(run) for run in drawn],
        "curves": curves,
    }


def _columns(estimates: Sequence[Estimate]) -> dict[str, list[float]]:
    """Return the columns y, low and high. Without intervals there is only the first."""
    columns = zip(("y", "low", "high"), zip(*estimates, strict=True), strict=True)
    return {name: list(map(_rounded, column)) for name, column in columns if None not in column}


def _charts_by_step(evaluations: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """Yield a chart for each benchmark and figure, with a line for each run whose checkpoints were evaluated."""
    all_series = checkpoint_series([run for run in evaluations if run.is_finished])
    lines = defaultdict(list)
    for number, series in enumerate(all_series):
        results = {run.checkpoint_step: results_of(run.last_row) for run in series}
        for subset in dict.fromkeys(subset for by_subset in results.values() for subset in by_subset):
            for name in figure_names(series):
                if points := {step: of[subset][name] for step, of in results.items() if name in of.get(subset, {})}:
                    data = {"x": list(points), **_columns(list(points.values()))}
                    lines[subset, name].append({"name": series_name(series), "colour": number, "data": data})
    for (subset, name), drawn in lines.items():
        yield {"figure": name, "benchmark": subset_label(subset), "lines": drawn}


def _charts_by_benchmark(evaluations: Sequence[StoredRun], runs: Sequence[StoredRun]) -> Iterator[dict[str, Any]]:
    """Yield a chart for each figure, with an interval for each benchmark of each evaluation that is in no series."""
    in_series = [run for series in checkpoint_series(evaluations) for run in series]
    others = [run for run in evaluations if run not in in_series and run.is_finished]
    for name in figure_names(others):
        marks = [
            {"run": runs.index(run), "benchmark": subset_label(subset), **figures[name]._asdict()}
            for run in others
            for subset, figures in results_of(run.last_row).items()
            if name in figures
        ]
        yield {"figure": name, "marks": marks}
