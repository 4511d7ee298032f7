"""A run before any model is loaded: its checked config, its environment and its data."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlx.artifacts.bases import BaseModelReference
from rlx.artifacts.model_records import RunModels
from rlx.artifacts.run_folder import RunFolder
from rlx.builder.plan import plan_text
from rlx.config.algorithms import DistillConfig, SupervisedConfig
from rlx.config.build import build_from_keys
from rlx.config.fields import Component
from rlx.config.fingerprints import recorded
from rlx.config.identity import identity
from rlx.config.paths import is_exported_first
from rlx.config.schema import Config
from rlx.config.services import with_services
from rlx.data.loading import UNNAMED, Data, for_new_envs, has_unnamed_rows, load_data, only_validates, sets_of
from rlx.data.supervised import Demonstrations, Pairs
from rlx.data.tasks import MakeLayout, line_break
from rlx.envs.base import Env, joined_sources
from rlx.envs.mixture import MixtureEnv
from rlx.errors import UserError, suggest, users_code
from rlx.process.imports import import_hashes
from rlx.rewards.manager import RewardManager
from rlx.rollout.scoreboard import ks_of


@dataclass(frozen=True)
class Experiment:
    config: Config
    env: Env
    reward_manager: RewardManager
    data: Data
    validating_sources: tuple[str, ...]  # those that do not change what the run learns
    learning_env: Env  # the environments of all other rows, whose code a resume compares
    chat_template: str | None  # the text of model.chat_template

    @classmethod
    def of(cls, config: Config) -> Self:
        """The environment is built and the data read. An evaluation's `run.steps` follows from that."""
        algorithm = config.algorithm
        reader: MakeLayout | None = None
        if isinstance(algorithm, SupervisedConfig):
            reader = Pairs if algorithm.pairs else Demonstrations
        with users_code("The environment"):
            unnamed, owners = _environments(config)
            env = MixtureEnv(owners, unnamed) if owners or not unnamed else unnamed
            # Before the data, which may take long, since it keeps the user's code as it is now.
            reward_manager = RewardManager(config, unnamed or env, owners)
            data = load_data(
                config.data,
                unnamed or env,
                download=not config.dry_run,
                reader=reader,
                evaluating=not algorithm.trains,
                owners=owners,
                max_prompts=config.validation.max_prompts,
                part_separator=line_break if config.dry_run else functools.cache(lambda: _part_separator(config)),
            )
        if data.train and not algorithm.trains:
            config.run.steps = math.ceil(len(config.validation.places(len(data.train))) / algorithm.prompts_per_step)
            ks_of(config, data.train)
        _check_names(config, env, data)
        sources = config.data.sources if algorithm.trains else {}
        validating = tuple(name for name, source in sources.items() if only_validates(source, owners[name]))
        learning = {name: owner for name, owner in owners.items() if name not in validating}
        if (template := config.model.chat_template) and "{" not in template:
            template = Path(template).read_text(encoding="utf-8")
        return cls(config, env, reward_manager, data, validating, MixtureEnv(learning, unnamed), template)

    def restarted(self) -> Self:
        """With new environments, since each is started only once. The data and the user's code stay as they were."""
        config = self.config
        with users_code("The environment"):
            unnamed, owners = _environments(config)
            env = MixtureEnv(owners, unnamed) if owners or not unnamed else unnamed
            reward_manager = RewardManager(config, unnamed or env, owners, earlier=self.reward_manager)
            data = for_new_envs(
                self.data, config.data, {UNNAMED: unnamed or env, **owners}, not config.algorithm.trains
            )
        return replace(self, env=env, reward_manager=reward_manager, data=data)

    def check_names(self) -> None:
        """Once more after the environment's start, since a Gym may name its agents only then."""
        _check_names(self.config, self.env, self.data)

    def identity(self) -> dict[str, Any]:
        """Files count by their content, so they may move."""
        train = self.data.train
        assert train is not None
        code = joined_sources([self.learning_env.source_code(), *self.reward_manager.source_code()])
        contents: dict[str, Any] = {
            "data.train": f"{len(train)} rows, content {train.fingerprint}",
            "reward code": code,
            "reward imports": import_hashes(
                [*self.learning_env._reward_definitions(), *self.reward_manager.definitions()]
            ),
        }
        if self.chat_template:
            contents["model.chat_template"] = self.chat_template
        sources = {name: rows for name, rows in self.config.data.sources.items() if name not in self.validating_sources}
        return recorded(identity(replace(self.config, data=replace(self.config.data, sources=sources)), contents))

    def columns(self) -> list[str]:
        """The columns that hold something in any row, of those whose names could be a function's parameters."""
        names: list[str] = []
        for tasks in (*sets_of(self.data.train).values(), *sets_of(self.data.validation).values()):
            names += itertools.chain(tasks.usage.unread, *tasks.usage.columns_by_role().values())
        outermost = (name.partition(".")[0] for name in names)
        return list(dict.fromkeys(filter(str.isidentifier, outermost)))

    def plan(self) -> str:
        return plan_text(self.config, self.data, self.env)


def _environments(config: Config) -> tuple[Env | None, dict[str, Env]]:
    """The one for data.train and data.validation, if the run reads those, and that of each source."""

    def built(component: Component) -> Env:
        if not isinstance(env := build_from_keys(with_services(component, config)), Env):
            raise UserError(f"env._target_={component._target_} is no environment. Make it a subclass of rlx.Env.")
        return env

    shared = functools.cache(lambda: built(config.env))
    owners = {name: built(source.env) if source.env else shared() for name, source in config.data.sources.items()}
    return shared() if has_unnamed_rows(config.data, owners, not config.algorithm.trains) else None, owners


def _part_separator(config: Config) -> str:
    """What the endpoint puts between the text parts of a message. Only a row that has several asks for it."""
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
        for name in sorted(unnamed.envs & config.data.sources.keys()) if unnamed else ():
            raise UserError(f"data.sources.{name} has the name of the run's own environment. Give it another.")
    if not config.algorithm.samples:
        return
    loaded = data.train.envs | (data.validation.envs if data.validation else set())
    if data.unread:  # a dry run has not read the sources that are on the hub
        loaded |= config.data.sources.keys()
    if (envs := env._names_in_play(loaded)) is None:
        return
    named = {f"rewards.{name}.envs": reward.envs for name, reward in config.rewards.items()}
    if isinstance(algorithm := config.algorithm, DistillConfig):
        named["algorithm.teachers"] = list(algorithm.teachers)
    for key, names in named.items():
        for name in sorted(set(names) - envs):
            raise UserError(f"{key} names {name}, which is no environment of this data. {suggest(name, sorted(envs))}")
    if isinstance(algorithm, DistillConfig) and not algorithm.teacher:
        for name in sorted(envs - algorithm.teachers.keys()):
            raise UserError(f"The tasks of {name} have no teacher. Set algorithm.teachers.{name} or algorithm.teacher.")
