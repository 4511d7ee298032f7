"""Prepares a run as far as that needs no model: its environments are built, and its data is read."""

import functools
import itertools
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlx.artifacts.bases import BaseModelReference
from rlx.artifacts.model_records import RunModels
from rlx.artifacts.run_folder import RunFolder
from rlx.builder.environments import Environments
from rlx.builder.plan import plan_text
from rlx.builder.plugins import Plugins
from rlx.config import given
from rlx.config.algorithms import SupervisedConfig, TeacherConfig
from rlx.config.fingerprints import recorded
from rlx.config.identity import identity
from rlx.config.paths import is_exported_first
from rlx.config.schema import Config
from rlx.config.sections import STEPS_FROM_EPOCHS
from rlx.data.loading import UNNAMED, Data, for_new_envs, load_data, only_validates, sets_of, with_played_validation
from rlx.data.supervised import Demonstrations, Pairs
from rlx.data.tasks import MakeLayout, line_break
from rlx.envs.base import Env
from rlx.errors import UserError, suggest, users_code
from rlx.process.user_modules import UserModules, imported_sources
from rlx.rewards.manager import RewardManager
from rlx.rollout.scoreboard import pass_at_k_values


@dataclass(frozen=True)
class Experiment:
    """This is all of a run that exists before any model is loaded. A dry run builds this, and nothing else."""

    config: Config  # as checked, but for run.steps where that follows from the data
    environments: Environments
    data: Data
    validating_sources: tuple[str, ...]  # those that do not change what the run learns
    chat_template: str | None  # the text of model.chat_template
    plugins: Plugins
    user_modules: UserModules  # for the training ranks, also after a restart

    @classmethod
    def of(cls, config: Config) -> Self:
        """Build the environments and read the data. The given config is left as it is."""
        algorithm = config.algorithm
        plugins = Plugins.of(config)
        reader: MakeLayout | None = None
        if isinstance(algorithm, SupervisedConfig):
            reader = Pairs if algorithm.pairs else Demonstrations
        with users_code("The environment"):
            # These come before the data, which may take long, since they keep the user's code as it is now.
            environments = Environments.of(config)
            data = load_data(
                config.data,
                environments.unnamed or environments.combined,
                download=not config.dry_run,
                reader=reader,
                evaluating=not algorithm.trains,
                owners=environments.by_source,
                max_prompts=config.validation.max_prompts,
                part_separator=line_break if config.dry_run else functools.cache(lambda: _part_separator(config)),
            )
            if config.validates_by_reward:
                data = with_played_validation(data, config.validation.answer_key, config.validation.max_prompts)
        if data.train and not algorithm.trains:
            steps = math.ceil(len(config.validation.indices(len(data.train))) / algorithm.prompts_per_step)
            config = replace(config, run=replace(config.run, steps=steps))
            pass_at_k_values(config, data.train)
        elif data.train and config.run.epochs:
            config = _with_steps_for_epochs(config, len(data.train))
        _check_names(config, environments.combined, data)
        environments.hooks.check()
        sources = config.data.sources if algorithm.trains else {}
        validating = [name for name, source in sources.items() if only_validates(source, environments.by_source[name])]
        template = config.model.chat_template
        if template and "{" not in template:
            template = Path(template).read_text(encoding="utf-8")
        user_modules = UserModules(plugins.sources | imported_sources(known=plugins.sources), list(sys.path))
        experiment = cls(config, environments, data, tuple(validating), template, plugins, user_modules)
        if data.train and not data.unread:
            environments.reward_manager.check_columns(experiment.columns())
        return experiment

    @property
    def env(self) -> Env:
        return self.environments.combined

    @property
    def reward_manager(self) -> RewardManager:
        return self.environments.reward_manager

    @property
    def rollout_workers(self) -> int:
        return self.environments.rollout_workers

    def restarted(self) -> Self:
        """Return a copy with new environments, since each starts only once. The data and the user's code stay."""
        config = self.config
        with users_code("The environment"):
            environments = Environments.of(config, self.reward_manager.sources, earlier_hooks=self.environments.hooks)
            data = for_new_envs(self.data, config.data, environments.owners, not config.algorithm.trains)
        return replace(self, environments=environments, data=data)

    def check_names(self) -> None:
        """Check the keys that name environments again after their start, since a Gym may name its agents only then."""
        _check_names(self.config, self.env, self.data)

    def identity(self) -> dict[str, Any]:
        """Return the settings that a resume compares. Files count by their content, so they may move."""
        train = self.data.train
        assert train is not None
        contents: dict[str, Any] = {
            "data.train": f"{len(train)} rows, content {train.fingerprint}",
            **self.environments.reward_code(without_sources=self.validating_sources),
            **self.plugins.code,
            **given.settings(),
        }
        if self.chat_template:
            contents["model.chat_template"] = self.chat_template
        sources = {name: rows for name, rows in self.config.data.sources.items() if name not in self.validating_sources}
        return recorded(identity(replace(self.config, data=replace(self.config.data, sources=sources)), contents))

    def columns(self) -> list[str]:
        """Return the columns that hold something in any row, of those whose names could be a function's parameters."""
        names: list[str] = []
        for tasks in (*sets_of(self.data.train).values(), *sets_of(self.data.validation).values()):
            names += itertools.chain(tasks.usage.unread, *tasks.usage.columns_by_role().values())
        outermost = (name.partition(".")[0] for name in names)
        return list(dict.fromkeys(filter(str.isidentifier, outermost)))

    def plan(self) -> str:
        return plan_text(self.config, self.data, self.env, self.rollout_workers)


def _with_steps_for_epochs(config: Config, tasks: int) -> Config:
    steps = math.ceil(config.run.prompts_in_epochs(tasks) / config.algorithm.prompts_per_step)
    run = replace(config.run, steps=steps if config.run.steps == STEPS_FROM_EPOCHS else min(steps, config.run.steps))
    if problem := next(run.length_problems(), None):
        raise UserError(problem)
    return replace(config, run=run)


def _part_separator(config: Config) -> str:
    """Return what the endpoint puts between the text parts of a message. Only a row that has several asks for it."""
    from rlx.chat.format import ChatFormat  # it imports transformers

    folder = RunFolder(Path(str(config.run.dir)))
    name = str(folder.start_model)
    if not folder.has_start_model:
        name = RunModels(config, folder.path, folder.earlier_manifest(config.run)).folder_of(
            "model.name", weights=False
        )
    model = replace(config.model, name=name, revision=None)
    if is_exported_first(name):
        base = BaseModelReference.of(Path(name)).fetched(weights=False)
        model = replace(model, name=base.name, tokenizer=model.tokenizer or base.tokenizer)
    return ChatFormat(model).part_separator


def _check_names(config: Config, env: Env, data: Data) -> None:
    """Keys that name environments must name those of the data."""
    if not data.train:
        return
    for tasks in (data.train, data.validation):
        unnamed = sets_of(tasks).get(UNNAMED)
        if unnamed and (clashes := unnamed.envs & config.data.sources.keys()):
            raise UserError(f"data.sources.{min(clashes)} has the name of the run's own environment. Give it another.")
    if not config.needs_engines or (config.validates_by_reward and not data.played_validation):
        return
    played = [data.played_validation] if config.validates_by_reward else [data.train, data.validation]
    loaded = {name for tasks in played if tasks for name in tasks.envs}
    if config.validates_by_reward:  # a reward of an RL recipe may name a source that only trains
        loaded |= config.data.sources.keys()
    if data.unread:  # a dry run has not read the sources that are on the hub
        loaded |= config.data.sources.keys()
    envs = env._task_names(loaded)
    if envs is None:
        return
    named = {f"rewards.{name}.envs": reward.envs for name, reward in config.rewards.items()}
    algorithm = config.algorithm
    if isinstance(algorithm, TeacherConfig):
        named["algorithm.teachers"] = list(algorithm.teachers)
    for key, names in named.items():
        if unknown := set(names) - envs:
            name = min(unknown)
            raise UserError(f"{key} names {name}, which is no environment of this data. {suggest(name, sorted(envs))}")
    if isinstance(algorithm, TeacherConfig) and algorithm.teachers and not algorithm.teacher:
        without_teacher = envs - algorithm.teachers.keys()
        if without_teacher:
            name = min(without_teacher)
            raise UserError(f"The tasks of {name} have no teacher. Set algorithm.teachers.{name} or algorithm.teacher.")
