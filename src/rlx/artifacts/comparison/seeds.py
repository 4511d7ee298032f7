"""Groups the runs that differ only in run.seed, and gives their means with intervals."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rlx.artifacts.comparison.intervals import CONFIDENCE, stated_estimate
from rlx.artifacts.comparison.runs import StoredRun
from rlx.artifacts.comparison.table import Table
from rlx.artifacts.ranking import left_out_of
from rlx.config.given import is_given
from rlx.config.identity import differing_keys


@dataclass(frozen=True)
class SeedGroup:
    """These runs have the same settings, code, data and models, apart from run.seed."""

    name: str  # the settings in which it differs from the other groups
    runs: list[StoredRun]

    @property
    def finished(self) -> list[StoredRun]:
        return _one_for_each_seed([run for run in self.runs if run.is_finished])

    @property
    def drawn(self) -> list[StoredRun]:
        """These make up the group's curves: the finished runs, or while there is none, those that are under way."""
        return self.finished or _one_for_each_seed([run for run in self.runs if run.step and not run.error])


def seed_groups(runs: Sequence[StoredRun]) -> list[SeedGroup]:
    """Return the groups of all these runs, or none if no two of them differ in their seed alone."""
    groups: list[list[StoredRun]] = []
    for run in runs:
        if same := next((group for group in groups if _is_same_experiment(run, group[0])), None):
            same.append(run)
        else:
            groups.append([run])
    if all(len(_one_for_each_seed(group)) == 1 for group in groups):
        return []
    names = _names([group[0] for group in groups])
    return [SeedGroup(name, group) for name, group in zip(names, groups, strict=True)]


def _is_same_experiment(run: StoredRun, other: StoredRun) -> bool:
    return run.has_settings_of(other, ["run.seed"]) and not run.identity_changes(other)


def _names(runs: Sequence[StoredRun]) -> list[str]:
    """Name each of these experiments by its config, and by its identity where the configs do not tell them apart."""
    keys = [key for key in differing_keys([run.config for run in runs]) if key != "run.seed"]
    parts = [[f"{key}={run.config.get(key)}" for key in keys] for run in runs]
    alike = [(one, other) for one, other in itertools.combinations(runs, 2) if one.has_settings_of(other, ["run.seed"])]
    for key in sorted({key for one, other in alike for key in one.identity_changes(other)}):
        for of_run, version in zip(parts, _versions(key, runs), strict=True):
            of_run.append(f"{key}: {version}")
    return [", ".join(of_run) or "all" for of_run in parts]


def _versions(key: str, runs: Sequence[StoredRun]) -> list[str]:
    """Return what each run has under a key of its identity. Code and models are too long to show, and are numbered."""
    if key == "data.train" or is_given(key):
        return [str(run.identity.get(key)) for run in runs]
    originals = [
        next(other for other in runs if other is run or key not in run.identity_changes(other)) for run in runs
    ]
    distinct = list(dict.fromkeys(originals))
    return [f"version {distinct.index(run) + 1} (as in {run.name})" for run in originals]


def seed_table(groups: Sequence[SeedGroup]) -> Table:
    rows = []
    for group in groups:
        finished = group.finished
        if not finished:
            rows.append([group.name, "0", "", "", "", ""])
            continue
        seeds = ", ".join(str(run.config["run.seed"]) for run in finished)
        first, last = min(run.step for run in finished), max(run.step for run in finished)
        for metric in _final_metrics(finished):
            mean = stated_estimate([run.last_row[metric] for run in finished])
            steps = str(last) if first == last else f"{first} to {last}"
            rows.append([group.name, str(len(finished)), seeds, steps, metric, mean.text()])
    headers = ["settings", "n", "seeds", "last step", "metric", f"mean ({CONFIDENCE:.0%} interval)"]
    return Table("Mean over seeds", headers, rows, [note for group in groups for note in _notes(group)])


def _one_for_each_seed(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """A repeated seed is no independent sample, so only its first run counts."""
    by_seed = {run.config["run.seed"]: run for run in reversed(runs)}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _final_metrics(runs: Sequence[StoredRun]) -> list[str]:
    shared = [name for name in runs[0].last_row if all(name in run.last_row for run in runs)]
    main = [name for name in (runs[0].config["checkpoint.metric"], "train/reward", "train/loss") if name in shared]
    return [*main[:1], *(name for name in shared if re.fullmatch("val/benchmark/.+/(reward|loss)", name))]


def _notes(group: SeedGroup) -> Iterator[str]:
    finished = group.finished
    for run in group.runs:
        if not run.is_finished:
            yield f"{run.name} is left out: {run.state}, at step {run.step} of {run.config['run.steps']}."
        elif run not in finished:
            yield f"{run.name} is left out: another run has the same settings and the same seed."
        elif run.collapse:
            yield f"{run.name} collapsed, and counts in the mean."
        if run in finished and (left_out := _left_out(run, _final_metrics(finished))):
            floor = run.last_row.get("val/reward_floor")
            with_them = "" if floor is None else f" Its val/reward_floor is {floor:.3f}."
            yield f"{run.name} counts without {left_out} of its last validation.{with_them}"
    if len({run.step for run in finished}) > 1:
        steps = ", ".join(f"{run.name} at {run.step}" for run in finished)
        yield f"These runs finished at different steps, and each counts with its last: {steps}."


def _left_out(run: StoredRun, metrics: Sequence[str]) -> str:
    """Name what the run's last validation left out, if that bears on any of these metrics."""
    is_affected = any(left_out_of(run.last_row, metric) for metric in metrics)
    return left_out_of(run.last_row, "val/reward") if is_affected else ""
