"""Imports the plug-ins that a config names, and collects their code for the resume check and for the ranks."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlx.config import given
from rlx.config.algorithms import GrpoConfig
from rlx.config.build import locate, module_named_in
from rlx.config.plugins import Plugin
from rlx.config.schema import Config
from rlx.envs.base import source_of
from rlx.process.imports import import_hashes, import_sources
from rlx.process.user_modules import Source, imported_sources, is_user_source


@dataclass(frozen=True)
class Plugins:
    """These are the user's functions in a run, apart from its environments and rewards."""

    loss: Plugin | None
    advantage: Plugin | None
    callbacks: tuple[Plugin, ...]
    code: dict[str, Any]  # what a resume compares of these, and of an optimizer of the user's
    sources: dict[str, Source]  # the user's modules as they are now, with those that only a call would import

    @classmethod
    def of(cls, config: Config) -> Self:
        algorithm, loss, advantage = config.algorithm, None, None
        if isinstance(algorithm, GrpoConfig) and algorithm.has_plugin_loss:
            loss = Plugin.of("algorithm.loss", algorithm.loss, ("inputs",), algorithm.loss_args)
        if isinstance(algorithm, GrpoConfig) and algorithm.advantage:
            advantage = Plugin.of("algorithm.advantage", algorithm.advantage, ("group",), algorithm.advantage_args)
        callbacks = tuple(Plugin.of("run.callbacks", path, ("step", "metrics"), {}) for path in config.run.callbacks)
        by_path = {plugin.path: plugin.function for plugin in (loss, advantage, *callbacks) if plugin}
        if algorithm.trains and not config.optim.is_plain_adamw:
            from rlx.builder.optimizers import check_optimizer  # it imports torch

            check_optimizer(config)
            by_path[config.optim._target_] = locate(config.optim._target_, "optim._target_")

        definitions = _users_definitions(by_path)
        code = {"plug-in code": source_of(*definitions), "plug-in imports": import_hashes(definitions)}
        sources = imported_sources() | import_sources(definitions)
        return cls(loss, advantage, callbacks, code if definitions else {}, sources)


def _users_definitions(by_path: dict[str, Any]) -> Sequence[object]:
    """Return the functions and the modules that name them, without a library's and those that were given as objects."""
    definitions = []
    for path, function in by_path.items():
        if not given.is_given(path):
            definitions += [module_named_in(path), getattr(function, "func", function)]  # a partial has a func
    return [each for each in definitions if is_user_source(getattr(inspect.getmodule(each), "__file__", None) or "")]
