"""Compares two evaluations prompt by prompt, which takes the prompts' own difficulty out of the noise."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rlx.artifacts.comparison.intervals import CONFIDENCE, stated_estimate
from rlx.artifacts.comparison.prompts import SavedRollout, prompt_key, prompt_of
from rlx.artifacts.comparison.results import ALL, checkpoint_series, subset_label, worth_showing
from rlx.artifacts.comparison.runs import StoredRun
from rlx.artifacts.comparison.table import Table, counted
from rlx.config.given import is_given
from rlx.config.identity import differing_keys, is_compared
from rlx.text import one_line

_PROMPTS_NAMED, _LABEL_CHARS = 3, 110
_KINDS_OF_KEYS = {
    "sample differently": ("validation.", "generation.", "rollout.max_turns", "model.max_seq_len"),
    "are graded differently": ("env.", "rewards.", "rollout.failure_reward"),
    "word their prompts differently": ("data.prompt_template", "data.system_prompt", "model.chat_template"),
}
_WITHOUT_BEARING = ("validation.max_prompts", "generation.temperature")  # an evaluation has validation.temperature


@dataclass
class Problem:
    """These are one evaluation's answers to one prompt."""

    label: str
    subsets: list[str]
    task_ids: set[str] = field(default_factory=set)
    rewards: list[float] = field(default_factory=list)

    @property
    def reward(self) -> float:
        return fmean(self.rewards)


Problems = dict[bytes, dict[str, Problem]]  # by the prompt's key, and then by the problem's id in the prompt index


@dataclass(frozen=True)
class Pair:
    """A pair is one prompt in both evaluations."""

    first: Problem
    second: Problem

    @property
    def difference(self) -> float:
        """This is 0 where only the rounding of a mean tells the two apart."""
        first, second = self.first.reward, self.second.reward
        return 0.0 if math.isclose(first, second, abs_tol=1e-12) else second - first


@dataclass(frozen=True)
class Comparison:
    """This holds the prompts that two evaluations share, and those that only one of them has scored."""

    first: StoredRun
    second: StoredRun
    pairs: list[Pair]
    only_first: list[Problem]
    only_second: list[Problem]

    @property
    def name(self) -> str:
        return f"{self.second.name} against {self.first.name}"


def comparisons(evaluations: Sequence[StoredRun]) -> Iterator[Comparison]:
    """Compare each finished evaluation with the first, and those of a run's checkpoints with the earliest too."""
    finished = [run for run in evaluations if run.is_finished]
    all_series = checkpoint_series(finished)
    alone = [run for run in finished if not any(run in series for series in all_series)]
    if leading := next((series for series in all_series if finished[0] in series), None):
        sets = [*all_series, [leading[0], *alone]]
    else:
        sets = [[*alone, *(run for series in all_series for run in series)], *all_series]
    for first, *others in (runs for runs in sets if len(runs) > 1):
        baseline = _problems(first)
        for second in others:
            yield _compare(first, second, baseline, _problems(second))


def _problems(run: StoredRun) -> Problems:
    index = run.task_index()
    problems: Problems = defaultdict(dict)
    for rollout in run.evaluated_rollouts():
        entry = index.get(rollout["task_id"], {"problem": "", "subsets": [f"env/{rollout['env']}"]})
        with_prompt = problems[prompt_key(rollout)]
        if entry["problem"] not in with_prompt:
            with_prompt[entry["problem"]] = Problem(_label(rollout), entry["subsets"])
        problem = with_prompt[entry["problem"]]
        problem.task_ids.add(rollout["task_id"])
        problem.rewards.append(rollout["reward"])
    return dict(problems)


def _label(rollout: SavedRollout) -> str:
    """Return the end of the prompt, since the beginning is often a template that all share."""
    prompt = prompt_of(rollout)
    text = " ".join(prompt[-1]["content"].split()) if prompt else ""
    return text if len(text) <= _LABEL_CHARS else f"... {text[-_LABEL_CHARS:].split(' ', 1)[-1]}"


def _compare(first: StoredRun, second: StoredRun, of_first: Problems, of_second: Problems) -> Comparison:
    comparison = Comparison(first, second, [], [], [])
    for key in of_first | of_second:
        left, right = of_first.get(key, {}), of_second.get(key, {})
        if len(left) == len(right) == 1:
            comparison.pairs.append(Pair(*left.values(), *right.values()))
            continue
        # Problems that share a prompt differ in their benchmark, or in a column that the model does not see.
        comparison.pairs.extend(Pair(left[problem], right[problem]) for problem in left if problem in right)
        comparison.only_first.extend(left[problem] for problem in left if problem not in right)
        comparison.only_second.extend(right[problem] for problem in right if problem not in left)
    return comparison


def paired_table(comparison: Comparison) -> Table:
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for pair in comparison.pairs:
        # An evaluation of one benchmark does not name it, so the other's name stands for both.
        for subset in (ALL, *max(pair.first.subsets, pair.second.subsets, key=len)):
            pairs[subset].append(pair)
    rows = [[subset_label(subset), *_cells(pairs[subset])] for subset in worth_showing(list(pairs))]
    names = [comparison.first.name, comparison.second.name]
    headers = ["benchmark", "prompts", *names, f"difference ({CONFIDENCE:.0%} interval)", "better", "worse", "equal"]
    notes = [] if rows else ["These two have no prompt in common."]
    notes += [*_unpaired(names[0], comparison.only_first), *_unpaired(names[1], comparison.only_second)]
    notes += [note for run in (comparison.first, comparison.second) for note in _missing_rollouts(run)]
    notes += _differences(comparison.first, comparison.second)
    return Table(f"Reward, prompt by prompt: {comparison.name}", headers, rows, notes)


def _cells(pairs: Sequence[Pair]) -> list[str]:
    differences = [pair.difference for pair in pairs]
    mean = stated_estimate(differences)
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    return [
        str(len(pairs)),
        f"{fmean(pair.first.reward for pair in pairs):.3f}",
        f"{fmean(pair.second.reward for pair in pairs):.3f}",
        mean.text("+"),
        *map(str, (better, worse, len(pairs) - better - worse)),
    ]


def _unpaired(name: str, problems: Sequence[Problem]) -> Iterator[str]:
    if problems:
        named = ", ".join(f'"{problem.label}"' for problem in problems[:_PROMPTS_NAMED])
        more = f" and {len(problems) - _PROMPTS_NAMED} more" if len(problems) > _PROMPTS_NAMED else ""
        yield f"Left out, since only {name} has a score for them: {counted(len(problems), 'prompt')}, {named}{more}."


def _missing_rollouts(run: StoredRun) -> Iterator[str]:
    paths = (run.folder.rollouts.path(step + 1, validation=True) for step in range(run.step))
    if missing := [path for path in paths if not path.exists()]:
        yield f"{run.name} has lost {counted(len(missing), 'file')} of its answers, such as {missing[0]}."


def _differences(first: StoredRun, second: StoredRun) -> Iterator[str]:
    """Name what may move the scores apart from the model."""
    keys = [
        key
        for key in differing_keys([first.config, second.config])
        if (is_compared(key, trains=False) or key == "generation._target_") and key not in _WITHOUT_BEARING
    ]
    for kind, prefixes in _KINDS_OF_KEYS.items():
        changes = [
            f"{key} is {_shown(first.config.get(key))} and {_shown(second.config.get(key))}"
            for key in keys
            if re.sub(r"^data\.sources\.[^.]+\.(?=env)", "", key).startswith(prefixes)
        ]
        if changes:
            yield f"{first.name} and {second.name} {kind}: {'; '.join(changes)}."
    code = [[run.identity.get(key) for key in ("reward code", "reward imports")] for run in (first, second)]
    if any(None not in both and both[0] != both[1] for both in zip(*code, strict=True)):
        yield f"{first.name} and {second.name} are graded differently: the reward's code is not the same."
    given = sorted(filter(is_given, first.identity.keys() | second.identity.keys()))
    if changed := [key for key in given if first.identity.get(key) != second.identity.get(key)]:
        yield f"{first.name} and {second.name} were given different objects: {'; '.join(changed)}."


def _shown(value: object) -> str:
    return one_line(json.dumps(value, ensure_ascii=False), 100)
