"""A run before any model is loaded: its checked config, its environment and its data."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.artifacts.run_folder import RunFolder
from rlx.config.algorithms import DistillConfig, GrpoConfig, SupervisedConfig
from rlx.config.build import build_from_keys
from rlx.config.fields import Component
from rlx.config.identity import identity
from rlx.config.layout import plan_layout
from rlx.config.memory.estimate import memory_estimate
from rlx.config.schema import Config
from rlx.config.secrets import concealed
from rlx.config.sections import GENERATED
from rlx.config.services import with_services
from rlx.data.loading import Data, load_data
from rlx.data.supervised import Demonstrations, Pairs
from rlx.envs.base import Env, joined_sources
from rlx.envs.mixture import MixtureEnv
from rlx.errors import UserError, suggest, users_code
from rlx.rewards.panel import Panel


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
            options = {"download": not config.dry_run, "evaluating": not algorithm.trains}
            data = load_data(config.data, env, reader=reader, owners=owners, **options)
        if data.train and algorithm.samples:
            _check_names(config, data.train.envs | (data.validation.envs if data.validation else set()))
        if data.train and not algorithm.trains:
            config.run.steps = math.ceil(len(config.validation.places(len(data.train))) / algorithm.prompts_per_step)
        return cls(config, env, Panel(config, env), data)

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
        config, algorithm = self.config, self.config.algorithm
        resumed = RunFolder(Path(str(config.run.dir))).checkpoints.newest().step
        lora = f", LoRA of rank {config.model.lora.rank}" if config.model.lora.rank else ""
        answers = f" x {config.group_size} answers of up to {config.generation.max_new_tokens} tokens"
        used = {
            "env": algorithm.samples,
            "policy": config.needs_ranks,
            "generation": algorithm.samples,
            "cluster": True,
        }
        lines = {
            "run": f"{config.run.name} in {config.run.dir}" + (f", from step {resumed}" if resumed else ""),
            "model": f"{config.model.name} (dtype {config.model.dtype}{lora})",
            **self._data(),
            "steps": f"{config.run.steps}, each {algorithm.prompts_per_step} prompts{answers * algorithm.samples}",
            "algorithm": self._algorithm(),
            "rewards": ", ".join(f"{name} x {own.weight:g}" for name, own in config.rewards.items()),
            **{group: getattr(config, group)._target_ for group, is_used in used.items() if is_used},
            **self._layout(),
            "logger": ", ".join(config.logger) or "none",
        }
        return concealed("\n".join(f"{name:<11} {text}" for name, text in lines.items() if text))

    def _algorithm(self) -> str:
        algorithm = self.config.algorithm
        parts = [algorithm.name, *[f"lr {self.config.optim.lr:g}"] * algorithm.trains]
        if isinstance(algorithm, GrpoConfig):
            parts += [f"{algorithm.loss} loss", f"{algorithm.loss_normalization} mean", f"KL {algorithm.kl_coef:g}"]
            parts += [f"staleness {algorithm.max_staleness}"]
        return ", ".join(parts)

    def _data(self) -> dict[str, str]:
        config, data, unread = self.config.data, self.data, "on the hub, and not read in a dry run"
        train = "data.sources" if config.sources else config.train or GENERATED
        validation = config.validation or (train if config.sources else f"held out of {train}")
        first = f"the first {limit} of " if (limit := self.config.validation.max_prompts) else ""
        if not self.config.algorithm.trains:
            return {"evaluate": f"{first}{validation if config.validates else train}: {data.train or unread}"}
        return {
            "train": f"{train}: {data.train or unread}",
            "validation": f"{first}{validation}: {data.validation or unread}" if config.validates else "none",
        }

    def _layout(self) -> dict[str, str]:
        if (gpus := self.config.cluster.gpus_per_node) is None:  # known only once the run has its nodes
            return {}
        layout = plan_layout(self.config, gpus)
        return {"layout": str(layout)} | ({"memory": memory_estimate(self.config, layout)} if gpus else {})


def _environments(config: Config) -> tuple[Env, dict[str, Env]]:
    """The run's, and that of each source."""

    def built(component: Component) -> Env:
        if not isinstance(env := build_from_keys(with_services(component, config)), Env):
            raise UserError(f"env._target_={component._target_} is no environment. Make it a subclass of rlx.Env.")
        return env

    shared = functools.cache(lambda: built(config.env))
    owners = {name: built(source.env) if source.env else shared() for name, source in config.data.sources.items()}
    return MixtureEnv(owners) if owners else shared(), owners


def _check_names(config: Config, envs: set[str]) -> None:
    named = {f"rewards.{name}.envs": reward.envs for name, reward in config.rewards.items()}
    if isinstance(algorithm := config.algorithm, DistillConfig):
        named["algorithm.teachers"] = list(algorithm.teachers)
    for key, names in named.items():
        for name in sorted(set(names) - envs):
            raise UserError(f"{key} names {name}, which is no environment of this data. {suggest(name, sorted(envs))}")
    if isinstance(algorithm, DistillConfig) and not algorithm.teacher:
        for name in sorted(envs - algorithm.teachers.keys()):
            raise UserError(f"The tasks of {name} have no teacher. Set algorithm.teachers.{name} or algorithm.teacher.")
