"""What the page shows, cut down so that its size does not grow with a run's length or a sweep's width."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rlx.artifacts import health
from rlx.artifacts.rollouts import calls_of
from rlx.artifacts.run_folder import RunFolder
from rlx.chat.messages import with_inline_reasoning
from rlx.config.identity import differing_keys
from rlx.records import Metrics

_POINTS, _POINTS_IN_ALL = 400, 80_000  # of one curve, and of the page
_ROLLOUT_BYTES = 3_000_000
_STEPS = {False: 12, True: 6}  # whose rollouts are shown, by whether they are of validation
_MESSAGE_CHARS, _MESSAGES = 3000, 40
_WINDOW = 50  # steps at most that the warnings look at


def content(runs: Mapping[str, RunFolder]) -> dict[str, Any]:
    configs = [folder.saved_config for folder in runs.values()]
    keys = differing_keys(configs)
    described = [
        {"name": name, "settings": [str(config.get(key, "")) for key in keys], **_run(folder, config, len(runs))}
        for (name, folder), config in zip(runs.items(), configs, strict=True)
    ]
    return {"keys": keys, "runs": described}


def _run(folder: RunFolder, config: dict[str, Any], runs: int) -> dict[str, Any]:
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    rows = list(folder.metrics)
    for row in rows:
        for name, value in row.items():
            if name != "step" and math.isfinite(value):
                series[name].append((row["step"], value))
    points = max(min(_POINTS, _POINTS_IN_ALL // runs // max(len(series), 1)), 2)
    error = folder.manifest.get("error")
    warnings = _warnings([row for row in rows if row["step"]])
    if error:
        warnings.insert(0, f"The run failed: {error}")
    stage = "failed" if error else "not finished"
    if folder.is_finished(config["run.steps"]):
        stage = "finished"
    values = [value for _, value in series.get(config["checkpoint.metric"], ())]
    is_evaluation = "val/prompts" in series  # its rows add up, so only the last one counts
    ends = values[-1:] if is_evaluation or len(values) < 2 else [values[0], values[-1]]
    return {
        "model": config["model.name"],
        "progress": f"step {rows[-1]['step'] if rows else 0} of {config['run.steps']}, {stage}",
        "primary_metric": config["checkpoint.metric"],
        "warnings": warnings,
        "curves": {name: _thinned(curve, points) for name, curve in series.items()},
        "ends": ends,
        "seconds": {
            name: sum(value for _, value in curve) for name, curve in series.items() if name.startswith("time/")
        },
        "rollouts": list(_rollouts(folder, runs)),
    }


def _warnings(rows: list[Metrics]) -> list[str]:
    window = min(max(health.WINDOW, len(rows) // 10), _WINDOW)
    return [message for _, message in health.symptoms(rows[0], rows[-window:])] if rows else []


def _thinned(series: Sequence[tuple[int, float]], points: int) -> dict[str, list[float]]:
    """Return the curve with at most so many points, each the mean over a window of steps."""
    size = math.ceil(len(series) / points)
    windows = [series[start : start + size] for start in range(0, len(series), size)]
    return {
        "x": [window[-1][0] for window in windows],
        "y": [float(f"{fmean(value for _, value in window):.5g}") for window in windows],
    }


def _rollouts(folder: RunFolder, runs: int) -> Iterator[dict[str, Any]]:
    """Yield the first groups of some evenly spaced steps, as many as fit into the page."""
    chosen = [
        (validation, step)
        for validation, count in _STEPS.items()
        for step in _evenly_spaced(folder.rollouts.steps(validation=validation), max(count // runs, 2))
    ]
    for validation, step in chosen:
        lines: list[dict[str, Any]] = []
        room = _ROLLOUT_BYTES // runs // len(chosen)
        chars = min(_MESSAGE_CHARS, room // 50)  # so that some fit, however many runs share the page
        has_all = True
        for saved in folder.rollouts.lines(step, validation=validation):
            line = _shortened(saved, chars)
            room -= _bytes_in_page(line)
            if room < 0:
                complete_groups = [kept for kept in lines if kept["group"] != line["group"]]
                lines = complete_groups or lines
                has_all = False
                break
            lines.append(line)
        title = f"{'validation' if validation else 'training'}, step {step}"
        yield {"title": title, "has_all": has_all, "lines": lines}


def _bytes_in_page(line: dict[str, Any]) -> int:
    return len(json.dumps(line, ensure_ascii=False).replace("<", "\\u003c").encode(errors="replace"))


def _evenly_spaced(steps: list[int], count: int) -> list[int]:
    """Return up to `count` of these steps, from the newest to the oldest."""
    if not steps:
        return []
    return sorted({steps[round(n * (len(steps) - 1) / (count - 1))] for n in range(count)}, reverse=True)


def _shortened(line: dict[str, Any], chars: int) -> dict[str, Any]:
    def said(message: dict[str, Any]) -> dict[str, Any]:
        shown = [_cut(call, chars) for call in calls_of(message)]
        return {"role": message["role"], "text": _cut(with_inline_reasoning(message)["content"], chars), "calls": shown}

    messages = list(map(said, line["messages"]))
    if (surplus := len(messages) - _MESSAGES) > 0:
        messages[_MESSAGES // 2 : -_MESSAGES // 2] = [
            {"role": "", "text": f"[{surplus} messages left out]", "calls": []}
        ]
    facts = {name: line.get(name) for name in ("answer", "reward_components", "grader") if line.get(name)}
    return {
        **{name: line.get(name) for name in ("env", "reward", "advantage", "turns", "finish_reason")},
        "group": line["group_id"],
        "tokens": line["generated_tokens"],
        "messages": messages,
        "facts": _cut(json.dumps(facts, ensure_ascii=False), chars) if facts else "",
    }


def _cut(text: str, chars: int) -> str:
    half = max(chars // 2, 1)
    surplus = len(text) - chars
    return f"{text[:half]}\n[{surplus} characters left out]\n{text[-half:]}" if surplus > 0 else text
