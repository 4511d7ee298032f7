"""The closing summary of a run, made from its folder, so that it covers what came before a resume too."""

import re
from itertools import islice
from statistics import fmean
from typing import Any

from rlx.artifacts.checkpoints import read_versioned
from rlx.artifacts.diagnosis import collapse_of, diagnosis
from rlx.artifacts.ranking import failures_behind, skips_behind
from rlx.artifacts.rollouts import Rollouts, calls_of
from rlx.artifacts.run_folder import RunFolder
from rlx.config.secrets import concealed
from rlx.records import Metrics, first_answer
from rlx.text import one_line

_COUNTS = {
    "train/too_long_prompts": "prompts were skipped as too long",
    "train/skipped_prompts": "prompts were skipped",
    "train/filtered_groups": "groups were filtered by dynamic sampling",
    "train/failed_episodes": "episodes failed",
}


def summary(folder: RunFolder) -> str:
    if folder.results.exists():
        return _evaluation(folder)
    rows = list(folder.metrics)
    cause = f", since {folder.early_finish['cause']}" if folder.early_finish else ""
    lines = [f"\nFinished {rows[-1]['step']} steps{cause}."]
    if collapse := collapse_of(folder, rows):
        lines.insert(0, f"\n{diagnosis(collapse, folder)}")
    first = "train/reward" if "train/reward" in rows[-1] else "train/loss"
    for name in (first, "val/reward", *_validation_sets(rows[-1]), "val/loss", "val/accuracy", "val/teacher_kl"):
        if rows_with_metric := [row for row in rows if name in row]:
            lines.append(
                f"  {name:<13} {_formatted(rows_with_metric[0], name)} -> {_formatted(rows_with_metric[-1], name)}"
            )
    for name, what in _COUNTS.items():
        if count := sum(row.get(name, 0) for row in rows):
            lines.append(f"  {count} {what}")

    lines += _examples(folder.rollouts, int(rows[-1]["step"]))
    model = f"{folder.model} (after the collapse)" if collapse else folder.model
    return "\n".join([*lines, "", f"Model:  {model}", f"Report: {folder.report}"])


def _validation_sets(row: Metrics) -> list[str]:
    """Return the rewards of the environments and the benchmarks, where there are several."""
    kinds = [[name for name in row if re.fullmatch(f"val/{kind}/.+/reward", name)] for kind in ("env", "benchmark")]
    return [name for names in kinds if len(names) > 1 for name in names]


def _formatted(row: Metrics, name: str) -> str:
    counts = {"episodes failed": failures_behind(row, name), "prompts were skipped": skips_behind(row, name)}
    left_out = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{row[name]:.3f}" + (f" ({left_out})" if left_out else "")


def _evaluation(folder: RunFolder) -> str:
    results = read_versioned(folder.results)
    metrics = results["metrics"]
    names = [name for name in metrics if f"{name}_low" in metrics]
    of_envs = [name for name in names if name.startswith("val/env/")]
    if len({name.rpartition("/")[0] for name in of_envs}) == 1:  # a lone environment's figures are the totals
        names = [name for name in names if name not in of_envs]
    lines = [f"\nEvaluated {metrics['val/prompts']:.0f} prompts, with {results['confidence']:.0%} intervals."]
    for name in names:
        bounds = f"{metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f}"
        missing = f", without {count} prompts" if (count := metrics.get(f"{name}_missing_prompts")) else ""
        lines.append(f"  {name:<{max(map(len, names))}}  {metrics[name]:.3f}  ({bounds}){missing}")
    for name, what in _COUNTS.items():
        if count := metrics.get(name.replace("train/", "val/")):
            lines.append(f"  {count} {what}, and are left out")
    if "val/reward_floor" in metrics:
        lines.append(f"  With those episodes counted as wrong, val/reward is {metrics['val/reward_floor']:.3f}")
    if share := metrics.get("val/truncated"):
        lines.append(f"  {share:.0%} of the answers were cut off at a limit")
    return "\n".join([*lines, "", f"Results: {folder.results}", f"Report:  {folder.report}"])


def _examples(rollouts: Rollouts, last_step: int) -> list[str]:
    """Return the lines that show an early answer and a late one."""
    validation = len(rollouts.steps(validation=True)) > 1
    if not (steps := rollouts.steps(validation=validation)):
        return []
    ends = steps[0], steps[-1]
    # Only the rewards are kept, since the whole files of a large step would take gigabytes.
    rewards = {
        step: [(line["task_id"], line["reward"]) for line in rollouts.lines(step, validation=validation)]
        for step in set(ends)
    }
    before, after = (
        next(islice(rollouts.lines(step, validation=validation), number, None))
        for step, number in zip(ends, _example_pair(*(rewards[step] for step in ends)), strict=True)
    )
    is_whole_run = validation or ends == (1, last_step)
    first, last = ("Before", "After") if is_whole_run else (f"At step {step}" for step in ends)
    lines = ["", f"Prompt: {_prompt(before)}", f"{first} (reward {before['reward']:g}): {_answer(before)}"]
    if first == last:
        return lines
    if after["task_id"] != before["task_id"]:
        lines.append(f"Prompt: {_prompt(after)}")
    return [*lines, f"{last} (reward {after['reward']:g}): {_answer(after)}"]


def _example_pair(before: list[tuple[str, float]], after: list[tuple[str, float]]) -> tuple[int, int]:
    """Return the numbers of two rollouts to show, given each one's task and reward.

    They are of the first task whose reward moved as the mean did, or else the first of each step.
    """
    trend = fmean(reward for _, reward in after) - fmean(reward for _, reward in before)
    later = {task: number for number, (task, _) in reversed(list(enumerate(after)))}
    pairs = [(number, later[task]) for number, (task, _) in enumerate(before) if task in later] or [(0, 0)]
    return next(((old, new) for old, new in pairs if (after[new][1] - before[old][1]) * trend > 0), pairs[0])


def _prompt(line: dict[str, Any]) -> str:
    return _text(line["messages"][first_answer(line["messages"], line["turns"]) - 1]["content"])


def _answer(line: dict[str, Any]) -> str:
    def said(message: dict[str, Any]) -> str:
        return " ".join([message["content"], *calls_of(message)])

    return _text(" | ".join(map(said, line["messages"][first_answer(line["messages"], line["turns"]) :])))


def _text(text: str) -> str:
    return one_line(" ".join(concealed(text).split()), 400)
