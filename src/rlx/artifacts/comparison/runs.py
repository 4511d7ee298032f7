"""What a comparison knows of one run, read once from its folder."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.artifacts.collapse import Collapse
from rlx.artifacts.comparison.prompts import SavedRollout
from rlx.artifacts.diagnosis import collapse_of
from rlx.artifacts.files import Journal
from rlx.artifacts.run_folder import RunFolder
from rlx.config.algorithms import EvalConfig
from rlx.config.identity import changed_keys, differing_keys
from rlx.records import Metrics


@dataclass(frozen=True, eq=False)
class StoredRun:
    """This is a run that has started, as its folder shows it now."""

    name: str
    folder: RunFolder
    config: dict[str, Any]  # by dotted key
    identity: dict[str, Any]
    last_row: Metrics  # of its metrics
    is_finished: bool
    error: str | None
    collapse: Collapse | None

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> Self:
        config, rows = folder.saved_config, list(folder.metrics)
        is_finished = folder.is_finished(config["run.steps"])
        last_row: Metrics = rows[-1] if rows else {"step": 0}
        identity, error = folder.manifest["identity"], folder.manifest.get("error")
        return cls(name, folder, config, identity, last_row, is_finished, error, collapse_of(folder, rows))

    @property
    def step(self) -> int:
        return int(self.last_row["step"])

    @property
    def state(self) -> str:
        return "finished" if self.is_finished else "failed" if self.error else "not finished"

    @property
    def is_evaluation(self) -> bool:
        return self.config["algorithm._target_"] == EvalConfig._target_

    @property
    def checkpoint_step(self) -> int | None:
        """This is the step of the checkpoint that an evaluation played. A folder step_0 holds the starting model's."""
        for path in (Path(self.config["model.name"]), self.folder.path):
            if self.is_evaluation and (named := re.fullmatch(r"step_(\d+)", path.name)):
                return int(named[1])
        return None

    def evaluated_rollouts(self) -> Iterator[SavedRollout]:
        for step in self.folder.rollouts.steps(validation=True):
            yield from self.folder.rollouts.lines(step, validation=True)

    def task_index(self) -> dict[str, dict[str, Any]]:
        """Return the `problem` and the `subsets` of each task id. An evaluation writes them when it finishes."""
        return {entry["task_id"]: entry for entry in Journal(self.folder.prompt_index)}

    def has_settings_of(self, other: Self, apart_from: Iterable[str]) -> bool:
        return set(differing_keys([self.config, other.config])) <= set(apart_from)

    def identity_changes(self, other: Self) -> list[str]:
        """Return the keys in which the identities differ, apart from the seed. They cover code, data and models."""
        by_reward = bool(self.config.get("validation.by_reward"))
        older_first = sorted([self.identity, other.identity], key=len)  # a later rlx records more keys
        keys = changed_keys(*older_first, by_reward=by_reward)
        return [key for key in keys if key != "run.seed"]


def run_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest ends of these folders' paths that tell them apart."""
    absolute = [path.resolve() for path in paths]
    common = os.path.commonpath([path.parent for path in absolute])
    return [str(path.relative_to(common)) for path in absolute]


def in_default_order(paths: Iterable[Path]) -> list[Path]:
    """Sort the runs of one folder by name, but its evaluations by age, since the first of them is the baseline.

    Those of a run's checkpoints stay together, in the order of their steps.
    """
    by_name = _in_step_order(paths)
    evaluations = [path for path in by_name if _holds_an_evaluation(RunFolder(path))]
    created = {path: RunFolder(path).manifest.get("created", "") for path in evaluations}
    sets = {path: path.parent if re.fullmatch(r"step_\d+", path.name) else path for path in evaluations}
    begun = {sets[path]: created[path] for path in sorted(evaluations, key=created.__getitem__, reverse=True)}
    by_age = iter(sorted(evaluations, key=lambda path: begun[sets[path]]))
    return [next(by_age) if path in created else path for path in by_name]


def _holds_an_evaluation(folder: RunFolder) -> bool:
    return folder.has_started and folder.saved_config["algorithm._target_"] == EvalConfig._target_


def _in_step_order(paths: Iterable[Path]) -> list[Path]:
    """Sort the folders so that step_2 comes before step_10."""
    return sorted(paths, key=lambda path: [re.sub(r"(?<=^step_)\d+$", _padded, part) for part in path.parts])


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
