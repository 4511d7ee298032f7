"""A run before any model is loaded: its checked config, its environment and its data."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.config.algorithms import DistillConfig, SupervisedConfig
from rlx.config.build import build_from_keys
from rlx.config.fields import Component
from rlx.config.identity import identity
from rlx.config.schema import Config
from rlx.config.secrets import concealed
from rlx.config.services import with_services
from rlx.data.loading import Data, load_data
from rlx.data.supervised import Demonstrations, Pairs
from rlx.envs.base import Env, joined_sources
from rlx.envs.mixture import MixtureEnv
from rlx.errors import UserError, suggest, users_code
from rlx.rewards.panel import Panel
from rlx.trainers.plan import plan_text
from rlx.trainers.scoreboard import ks_of


@dataclass(frozen=True)
class Experiment:
    config: Config
    env: Env
    panel: Panel
    data: Data

    @classmethod
    def of(cls, config: Config) -> Self:
        """The environment is built and the data read. An evaluation's `run.steps` follows from that."""
        algorithm, reader = config.algorithm, None
        if isinstance(algorithm, SupervisedConfig):
            reader = Pairs if algorithm.pairs else Demonstrations
        with users_code("The environment"):
            env, owners = _environments(config)
            panel = Panel(config, env, owners)  # before the data, which is slow, since it keeps the code as it is now
            options = {"download": not config.dry_run, "evaluating": not algorithm.trains}
            data = load_data(config.data, env, reader=reader, owners=owners, **options)
        if data.train and not algorithm.trains:
            config.run.steps = math.ceil(len(config.validation.places(len(data.train))) / algorithm.prompts_per_step)
            ks_of(config, data.train)
        _check_names(config, env, data)
        return cls(config, env, panel, data)

    def check_names(self) -> None:
        """Once more after the environment's start, since a Gym may name its agents only then."""
        _check_names(self.config, self.env, self.data)

    def identity(self) -> dict[str, Any]:
        """Files count by their content, so they may move."""
        train = self.data.train
        assert train is not None
        code = joined_sources([self.env.source_code(), *self.panel.source_code()])
        contents = {"data.train": f"{len(train)} rows, content {train.fingerprint}", "reward code": code}
        if (template := self.config.model.chat_template) and "{" not in template:
            contents["model.chat_template"] = Path(template).read_text(encoding="utf-8")
        return concealed(identity(self.config, contents))

    def plan(self) -> str:
        return plan_text(self.config, self.data, self.env)


def _environments(config: Config) -> tuple[Env, dict[str, Env]]:
    """The run's, and that of each source."""

    def built(component: Component) -> Env:
        if not isinstance(env := build_from_keys(with_services(component, config)), Env):
            raise UserError(f"env._target_={component._target_} is no environment. Make it a subclass of rlx.Env.")
        return env

    shared = functools.cache(lambda: built(config.env))
    owners = {name: built(source.env) if source.env else shared() for name, source in config.data.sources.items()}
    return MixtureEnv(owners) if owners else shared(), owners


def _check_names(config: Config, env: Env, data: Data) -> None:
    """Keys that name environments must name those of the data."""
    if not data.train or not config.algorithm.samples:
        return
    if (envs := env._names_in_play(data.train.envs | (data.validation.envs if data.validation else set()))) is None:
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
