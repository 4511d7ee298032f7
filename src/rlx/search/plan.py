"""The checks before a search, and what they settle."""

import importlib.metadata
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, ListConfig

from rlx import runner
from rlx.artifacts.checkpoints import read_versioned
from rlx.artifacts.run_folder import new_run_dir
from rlx.config import overrides, sweep
from rlx.config.checkpoint_patterns import is_pattern
from rlx.config.identity import differences
from rlx.config.recipes import recipe_values
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.secrets import concealed
from rlx.errors import UserError
from rlx.search.space import Space

# Beside what a run learns, these decide whether the values of two trials can be compared.
_MEASURING_KEYS = (
    *("checkpoint.metric", "checkpoint.mode", "run.steps", "run.epochs", "run.validate_every"),
    *("data.validation", "validation."),
)
_FAILURE_RATE = "hydra.sweeper.max_failure_rate"


def is_search(config: DictConfig) -> bool:
    return str(config.hydra.sweeper._target_).endswith(".OptunaSweeper")


def check_release() -> None:
    release = importlib.metadata.version("hydra-optuna-sweeper")
    if release != overrides.OPTUNA_SWEEPER_RELEASE:
        raise UserError(f"rlx cannot search with hydra-optuna-sweeper {release}. {overrides.INSTALL_OPTUNA_SWEEPER}")


@dataclass(frozen=True)
class SearchPlan:
    """This is a search that has passed its checks."""

    root: Path  # its run.dir
    space: Space
    example: Config  # of the first run that was checked; all trials share its metric and its kind of cluster
    direction: str
    max_failure_rate: float
    settings: dict[str, Any]  # what must be the same when the search goes on

    @classmethod
    def of(cls, config: DictConfig) -> Self:
        """Check the search that Hydra has composed. Nothing is written."""
        _check_sweeper(config.hydra)
        space = Space.of(config)
        members = [sweep.checked_member(config, number, each) for number, each in enumerate(space.extremes())]
        _check_alike([member.config for member in members])
        example = members[0].config
        direction = _direction(config.hydra.sweeper.direction, example)
        root = Path(example.run.dir or new_run_dir(str(example.run.name)))
        for member in reversed(members):  # which leaves the first one's secrets active
            member.secrets.activate()
            sweep.move_into_sweep(member.config, root, member.folder)
            if example.dry_run:
                runner.prepare(member.config).plan()  # which refuses a run that cannot fit
            else:
                runner.try_out(member.config)
        plan = cls(root, space, example, direction, _max_failure_rate(config), _settings(config, space, example))
        plan.check_resume()
        return plan

    @property
    def record(self) -> Path:
        return self.root.expanduser() / "search.json"

    def check_resume(self) -> None:
        if not self.record.exists() or not self.settings or self.example.run.accept_changes:
            return
        stored = read_versioned(self.record)["settings"]
        if changes := list(differences(stored, self.settings, by_reward=self.example.validates_by_reward)):
            raise UserError(
                "\n  ".join([f"The search in {self.root} began with other settings:", *changes])
                + "\nUndo these changes, name a new run.dir, or add run.accept_changes=true to compare its trials all "
                "the same."
            )

    def text(self, sweeper: DictConfig) -> str:
        at_once = f"{sweeper.n_jobs} at a time" if self.example.cluster.submit else "one after another"
        sampler = sweeper.sampler._target_.rpartition(".")[2]
        return (
            f"search      {sweeper.n_trials} trials in {self.root}, {at_once}, by {sampler}\n"
            f"objective   {self.direction} {self.example.checkpoint.metric}\n"
            f"space       {' '.join(self.space.for_optuna())}"
        )


def _check_sweeper(hydra: DictConfig) -> None:
    sweeper = hydra.sweeper
    if not hydra.launcher._target_.endswith(".BasicLauncher"):
        raise UserError(
            "A search could not find the jobs of this hydra/launcher again after a stop. Remove it. cluster=slurm runs "
            "trials side by side."
        )
    if sweeper.sampler._target_.endswith(".GridSampler"):
        raise UserError("A grid needs no search. Remove hydra/sweeper=optuna, and -m runs each combination once.")
    for name in ("search_space", "custom_search_space"):
        if sweeper.get(name):
            raise UserError(f"rlx cannot check the trials of hydra.sweeper.{name}. Use hydra.sweeper.params.")
    for name in ("n_trials", "n_jobs"):
        if sweeper[name] < 1:
            raise UserError(f"hydra.sweeper.{name}={sweeper[name]}: the value must be at least 1.")
    if not 0 <= sweeper.max_failure_rate <= 1:
        raise UserError(f"{_FAILURE_RATE}={sweeper.max_failure_rate}: the value must be between 0 and 1.")


def _check_alike(configs: list[Config]) -> None:
    shared = {
        "run.dir": {config.run.dir for config in configs},
        "checkpoint.metric": {config.checkpoint.metric for config in configs},
        "checkpoint.mode": {config.checkpoint.mode for config in configs},
        "use of Slurm": {config.cluster.submit for config in configs},
    }
    for name, values in shared.items():
        if len(values) > 1:
            raise UserError(f"The trials of a search share one {name}. Give it a value that is the same for all.")
    for config in configs:
        if is_pattern(config.model.name):
            raise UserError(
                f"model.name={config.model.name} stands for several checkpoints, and a trial of a search has one "
                "value. Name one checkpoint, or remove hydra/sweeper=optuna and sweep over a grid."
            )
        if config.algorithm.trains and str(config.checkpoint.metric).startswith("val/") and not config.data.validates:
            raise UserError(
                f"The search compares {config.checkpoint.metric}, which needs validation. Set data.validation, or set "
                "checkpoint.metric to a train/ metric."
            )


def _direction(given: Any, config: Config) -> str:
    """The sweeper's default is a member of an enum, and what a user writes is text."""
    direction = {"max": "maximize", "min": "minimize"}[str(config.checkpoint.mode)]
    if not isinstance(given, Enum) and (list(given) if isinstance(given, ListConfig) else [given]) != [direction]:
        raise UserError(
            f"hydra.sweeper.direction={given} contradicts checkpoint.mode={config.checkpoint.mode}, by which the "
            f"search is to {direction} {config.checkpoint.metric}. Remove the direction, or change checkpoint.mode."
        )
    return direction


def _max_failure_rate(config: DictConfig) -> float:
    """The sweeper's default of 0 would end the search at the first trial that fails."""
    typed = overrides.parse(overrides.all_of_job(config.hydra))
    written = {*(entry.key_or_group for entry in typed), *flatten(recipe_values(overrides.recipe_names(typed)))}
    rate = config.hydra.sweeper.max_failure_rate
    return rate if rate or _FAILURE_RATE in written else 1.0


def _settings(config: DictConfig, space: Space, example: Config) -> dict[str, Any]:
    """Return nothing in a dry run that has left its data on the hub."""
    experiment = runner.prepare(example)
    if not experiment.data.train or experiment.data.unread:
        return {}
    values = flatten(concealed(to_dict(example)))
    validation = experiment.data.validation
    storage = {f"hydra.sweeper.{name}": config.hydra.sweeper[name] for name in ("storage", "study_name")}
    return {
        **replace(experiment, validating_sources=()).identity(),  # a source that only validates is part of the measure
        "the validation data": f"{len(validation)} rows, content {validation.fingerprint}" if validation else None,
        **{key: value for key, value in values.items() if key.startswith(_MEASURING_KEYS)},
        **concealed(storage),
        "the space": " ".join(sorted(space.for_optuna())),
    }
