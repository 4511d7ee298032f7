"""The rollouts that the page shows, as many as fit into it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from rlx.artifacts.comparison.paired import Comparison, Problem
from rlx.artifacts.comparison.prompts import SavedRollout, prompt_of
from rlx.artifacts.comparison.results import ALL, results_of, subset_label
from rlx.artifacts.comparison.runs import StoredRun
from rlx.artifacts.rollouts import GROUPS_IN_STEP, calls_of
from rlx.artifacts.run_folder import RunFolder
from rlx.chat.messages import with_inline_reasoning

_ROLLOUT_BYTES, _CHANGE_BYTES = 3_000_000, 1_500_000
_STEPS = {False: 12, True: 6}  # whose rollouts are shown, by whether they are of validation
_MESSAGE_CHARS, _MESSAGES = 3000, 40
_MOST_CHANGES = 500


def training_rollouts(folder: RunFolder, runs: int) -> Iterator[dict[str, Any]]:
    """Yield the first groups of some evenly spaced steps."""
    chosen = [
        (validation, step)
        for validation, count in _STEPS.items()
        for step in _evenly_spaced(folder.rollouts.steps(validation=validation), max(count // runs, 2))
    ]
    for validation, step in chosen:
        title = f"{'validation' if validation else 'training'}, step {step}"
        saved = folder.rollouts.lines(step, validation=validation)
        groups = _first_groups(saved, _ROLLOUT_BYTES // runs // len(chosen))
        first_line = next(folder.rollouts.lines(step, validation=validation), {})
        yield {"title": title, "sampled_from": first_line.get(GROUPS_IN_STEP), **groups}


def thinning_note(run: StoredRun) -> str | None:
    """Return a sentence that says which steps have training rollouts, unless all do."""
    every = run.config.get("run.save_rollouts_every", 1)
    if every == 1 or "train/reward" not in run.last_row:
        return None
    saves = f"the training rollouts of one step in {every}" if every else "no training rollouts"
    return f"{run.name} saves {saves} (run.save_rollouts_every={every}). Its curves cover all episodes."


def evaluation_rollouts(run: StoredRun, runs: int) -> Iterator[dict[str, Any]]:
    """Yield the first groups of each benchmark."""
    index = run.task_index()
    benchmarks = [subset for subset in results_of(run.last_row) if index and subset.startswith("benchmark/")]
    for subset in benchmarks or [ALL]:
        saved = (
            line for line in run.evaluated_rollouts() if subset == ALL or subset in index[line["task_id"]]["subsets"]
        )
        groups = _first_groups(saved, _ROLLOUT_BYTES // runs // max(len(benchmarks), 1))
        if groups["lines"]:
            yield {"title": subset_label(subset), **groups}


def changed_prompts(comparison: Comparison, comparisons: int) -> dict[str, Any]:
    """Return the prompts whose reward changed, the largest changes first, each with an answer from either side."""
    changed = sorted((pair for pair in comparison.pairs if pair.difference), key=lambda pair: -abs(pair.difference))
    shown = changed[:_MOST_CHANGES]
    room = _CHANGE_BYTES // comparisons
    chars = min(_MESSAGE_CHARS, room // 50)
    firsts = _typical_answers(comparison.first, [pair.first for pair in shown], chars)
    seconds = _typical_answers(comparison.second, [pair.second for pair in shown], chars)
    prompts = []
    for pair, first, second in zip(shown, firsts, seconds, strict=True):
        subsets = max(pair.first.subsets, pair.second.subsets, key=len)
        prompt = {
            "label": pair.first.label,
            "benchmark": subsets[-1].partition("/")[2],
            "difference": pair.difference,
            "prompt": first.pop("prompt"),
            "sides": [first, {name: value for name, value in second.items() if name != "prompt"}],
        }
        room -= _bytes_in_page(prompt)
        if room < 0:
            break
        prompts.append(prompt)
    return {"names": [comparison.first.name, comparison.second.name], "changed": len(changed), "prompts": prompts}


def _typical_answers(run: StoredRun, problems: list[Problem], chars: int) -> list[dict[str, Any]]:
    """Return, for each problem, its first answer among those whose reward is nearest to its mean."""
    waiting = defaultdict(list)
    for position, problem in enumerate(problems):
        _, typical = min((abs(reward - problem.reward), reward) for reward in problem.rewards)
        for task_id in problem.task_ids:
            waiting[task_id, typical].append(position)
    answers: dict[int, dict[str, Any]] = {}
    for line in run.evaluated_rollouts():
        for position in waiting.pop((line["task_id"], line["reward"]), ()):
            prompt, problem = prompt_of(line), problems[position]
            answer = _shortened(line | {"messages": line["messages"][len(prompt) :]}, chars)
            answer |= {"mean": problem.reward, "answers": len(problem.rewards)}
            answers.setdefault(
                position, answer | {"prompt": _shortened(line | {"messages": prompt}, chars)["messages"]}
            )
    return [answers[position] for position in range(len(problems))]


def _first_groups(saved: Iterable[SavedRollout], room: int) -> dict[str, Any]:
    lines: list[dict[str, Any]] = []
    chars = min(_MESSAGE_CHARS, room // 50)  # so that some fit, however many runs share the page
    for rollout in saved:
        line = _shortened(rollout, chars)
        room -= _bytes_in_page(line)
        if room < 0:
            complete_groups = [kept for kept in lines if kept["group"] != line["group"]]
            return {"has_all": False, "lines": complete_groups or lines}
        lines.append(line)
    return {"has_all": True, "lines": lines}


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
