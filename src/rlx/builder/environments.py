"""Builds a run's environments and its reward manager, and collects the user's code in them for the resume check."""

import functools
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.builder.worker_count import worker_count
from rlx.config import given
from rlx.config.build import build_from_keys, locate
from rlx.config.fields import Component
from rlx.config.project import data_paths
from rlx.config.rewards import ENV_REWARD
from rlx.config.schema import Config
from rlx.config.services import with_services
from rlx.config.workers import WorkerPlace
from rlx.data.loading import UNNAMED, has_unnamed_rows
from rlx.envs.base import Env, RunContext, source_of
from rlx.envs.hooks import EnvHooks
from rlx.envs.mixture import MixtureEnv
from rlx.errors import UserError
from rlx.process.imports import import_hashes
from rlx.process.user_modules import Source
from rlx.rewards.manager import RewardManager


@dataclass(frozen=True)
class Environments:
    """These are the environments of a run, with the reward manager that scores their episodes."""

    by_source: dict[str, Env]  # for each entry of data.sources
    unnamed: Env | None  # for data.train and data.validation, if the run reads those
    combined: Env  # plays any task of the run
    reward_manager: RewardManager
    hooks: EnvHooks
    rollout_workers: int  # 0 where the driver plays the episodes

    @classmethod
    def of(
        cls,
        config: Config,
        sources: Mapping[str, Source] | None = None,
        place: WorkerPlace | None = None,
        earlier_hooks: EnvHooks | None = None,
        stand_in: Env | None = None,
    ) -> Self:
        """`sources` keep the user's code as it was when the run began.

        A rollout worker gives its `place`, and a `stand_in` for the environments that the driver directs.
        """
        default = functools.cache(lambda: _build_env(config.env, config, stand_in))
        by_source = {
            name: _build_env(source.env, config, stand_in) if source.env else default()
            for name, source in config.data.sources.items()
        }
        unnamed = default() if has_unnamed_rows(config.data, by_source, not config.algorithm.trains) else None
        combined = unnamed if unnamed and not by_source else MixtureEnv(by_source, unnamed)
        envs = _with_unnamed(by_source, unnamed)
        workers = place.count if place else worker_count(config, envs.values())
        reward_manager = RewardManager(config, envs, sources, workers=workers, place=place)
        hooks = EnvHooks(config, by_source, unnamed, earlier_hooks)
        return cls(by_source, unnamed, combined, reward_manager, hooks, workers)

    @property
    def owners(self) -> dict[str, Env]:
        """These are the environments by the names under which the data knows them."""
        return {UNNAMED: self.unnamed or self.combined, **self.by_source}

    @property
    def directed_by_driver(self) -> list[Env]:
        """These are the environments whose `play` stays in the driver in a run with rollout workers, each once."""
        envs = _with_unnamed(self.by_source, self.unnamed).values()
        return list({id(env): env for env in envs if env._directed_by_driver}.values())

    def reward_code(self, without_sources: Collection[str]) -> dict[str, Any]:
        """Return the user's code that decides the rewards, and the hashes of the user's modules that it imports.

        Stored runs hold this text, so its order must stay: each environment with its `env.reward`, then the rewards.
        """
        by_source = {name: env for name, env in self.by_source.items() if name not in without_sources}
        env_texts, entry_texts = [], []
        definitions: list[object] = []
        for source, env in _with_unnamed(by_source, self.unnamed).items():
            by_entry = self.reward_manager.user_code(source)
            definitions += [type(env), *env._tool_functions]
            definitions += [definition for user_code in by_entry.values() for definition in user_code]
            env_reward = source_of(*by_entry.pop(ENV_REWARD, ()))
            env_texts.append(_joined([env_reward, *map(source_of, env._tool_functions), env.source_code()]))
            entry_texts += [source_of(*user_code) for user_code in by_entry.values()]
        return {
            "reward code": _joined([_joined(env_texts), *entry_texts]),
            "reward imports": import_hashes(each for each in definitions if not given.holds(each)),
        }


def run_context(config: Config, folder: Path, base_url: Callable[[], Awaitable[str]], *, validates: bool) -> RunContext:
    group_sizes = [config.group_size, config.validation.samples_per_prompt] if validates else [config.group_size]
    patience = config.server_patience
    return RunContext(folder, base_url, _group_sizes=group_sizes, _patience=patience, _data=data_paths(config.data))


def _build_env(component: Component, config: Config, stand_in: Env | None) -> Env:
    if stand_in and getattr(locate(component._target_, "env._target_"), "_directed_by_driver", False):
        return stand_in
    env = build_from_keys(with_services(component, config))
    if not isinstance(env, Env):
        raise UserError(f"env._target_={component._target_} is no environment. Make it a subclass of rlx.Env.")
    return env


def _with_unnamed(by_source: dict[str, Env], unnamed: Env | None) -> dict[str, Env]:
    return by_source | {UNNAMED: unnamed} if unnamed else by_source


def _joined(texts: Iterable[str]) -> str:
    """Join the texts that are not empty, each only once."""
    return "\n".join(dict.fromkeys(text for text in texts if text))
