"""report.html: a run's curves and some of its rollouts, in one file that needs no network."""

from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.artifacts.run_folder import RunFolder

_CURVES = (
    *("train/reward", "val/reward", "train/length", "train/truncated", "train/entropy", "train/kl"),
    *("train/groups_uniform", "train/grad_norm", "train/logprob_error", "time/step"),
)
_MAX_ROLLOUTS = 32


def write_report(folder: RunFolder, name: str) -> None:
    import jinja2

    rows = list(folder.metrics)
    curves = [_curve(metric, rows) for metric in _CURVES if any(metric in row for row in rows)]
    rollouts = {
        f"{'Validation' if validation else 'Training'}, step {step}": folder.rollouts.read(step, validation=validation)
        for validation in (True, False)
        for steps in [folder.rollouts.steps(validation=validation)]
        for step in sorted({*steps[:1], *steps[-1:]})
    }
    template = jinja2.Template(Path(__file__).with_name("report.html.j2").read_text(), autoescape=True)
    files.write_text(folder.report, template.render(name=name, curves=curves, rollouts=rollouts, most=_MAX_ROLLOUTS))


def _curve(metric: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The points on a canvas of 300 by 100, and the ranges that it spans."""
    steps, values = zip(*((row["step"], row[metric]) for row in rows if metric in row), strict=True)
    width, height = (steps[-1] - steps[0]) or 1, (max(values) - min(values)) or 1
    points = [
        f"{300 * (step - steps[0]) / width:.1f},{100 * (max(values) - value) / height:.1f}"
        for step, value in zip(steps, values, strict=True)
    ]
    return {"name": metric, "points": " ".join(points + points[-1:]), "steps": steps, "values": values}
