"""The table of the evaluations of a run's checkpoints, and the note on the checkpoints that the run has not kept."""

import re
from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rlx.artifacts.checkpoints import read_versioned
from rlx.artifacts.ranking import left_out_of
from rlx.artifacts.run_folder import RunFolder
from rlx.records import Metrics
from rlx.text import one_line

_LONGEST_NOTE = 120
_MOST_STEPS_NAMED = 8
_HEADLINE = re.compile(r"val/(reward|pass@\d+|cons@\d+)")


def results_table(evaluations: Mapping[int, Path], notes: Mapping[int, str]) -> str:
    """Return a row for each step, with the results in its evaluation's folder and any note on it."""
    files = {step: RunFolder(path).results for step, path in evaluations.items()}
    saved = {step: read_versioned(path) for step, path in files.items() if path.exists()}
    results: dict[int, Metrics] = {step: content["metrics"] for step, content in saved.items()}
    names = _columns(list(results.values()))
    headers = ["step", *(name.removeprefix("val/") for name in names)]
    table = Table(*(Column(Text(header), justify="right") for header in headers), "", box=box.SIMPLE_HEAD)
    table.show_edge = False
    for step in sorted(evaluations.keys() | notes.keys()):
        metrics = results.get(step, {})
        note = "; ".join(filter(None, [notes.get(step), _left_out(metrics)]))
        cells = [str(step), *(_cell(metrics, name) for name in names), one_line(note, _LONGEST_NOTE)]
        table.add_row(*map(Text, cells))
    console = Console(width=10_000, color_system=None)
    with console.capture() as captured:
        console.print(table)
    intervals = f", with {next(iter(saved.values()))['confidence']:.0%} intervals" if saved else ""
    return "\n".join([f"Results by step{intervals}:", *(line.rstrip() for line in captured.get().splitlines())])


def _columns(results: list[Metrics]) -> list[str]:
    """Return the metrics to show. Those at k=1 are left out, since they repeat a reward of 0 or 1."""
    present = list(dict.fromkeys(name for metrics in results for name in metrics))
    names = [name for name in present if _HEADLINE.fullmatch(name) and not name.endswith("@1")]
    for kind in ("env", "benchmark"):
        of_parts = [name for name in present if re.fullmatch(f"val/{kind}/[^/]+/reward", name)]
        names += of_parts if len(of_parts) > 1 else []
    return names + [name for name in ("val/length", "val/truncated") if name in present]


def _cell(metrics: Metrics, name: str) -> str:
    if name not in metrics:
        return ""
    if name == "val/reward":
        return f"{metrics[name]:.3f} ({metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f})"
    return format(metrics[name], {"val/length": ".0f", "val/truncated": ".0%"}.get(name, ".3f"))


def _left_out(metrics: Metrics) -> str:
    if not (left_out := left_out_of(metrics, "val/reward")):
        return ""
    floor = f" (reward_floor {metrics['val/reward_floor']:.3f})" if "val/reward_floor" in metrics else ""
    return f"without {left_out}{floor}"


def retention_note(run: RunFolder) -> str | None:
    """Say which checkpoints the run has pruned, or may yet prune. Return None if it keeps all."""
    if not run.has_started or not (steps := run.checkpoints.steps()):
        return None
    config = run.saved_config
    kept, every = config["checkpoint.keep_top_k"], config["checkpoint.every"]
    if kept is None:
        return None
    gone = [str(step) for step in range(every, steps[-1], every) if step not in steps] if every else []
    if not gone and run.finished_step:
        return None
    best = f"its best {kept} by {config['checkpoint.metric']} and " if kept else ""
    if len(gone) > _MOST_STEPS_NAMED:
        gone = [*gone[: _MOST_STEPS_NAMED - 1], f"and {len(gone) - _MOST_STEPS_NAMED + 1} more"]
    effect = f"These steps are pruned: {', '.join(gone)}." if gone else "It prunes the others as it goes on."
    return (
        f"{run.path} keeps only some checkpoints: {best}its newest (checkpoint.keep_top_k={kept}). {effect} "
        "To evaluate all, train with checkpoint.keep_top_k=null."
    )
