"""This module holds the sweepers of `-m`. Hydra looks for sweepers in this package alone."""

from typing import Any

from hydra._internal.core_plugins import basic_sweeper
from hydra.core.override_parser.types import Override
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class ConcealingSweeper(basic_sweeper.BasicSweeper):
    """This is Hydra's sweeper with two changes.

    It conceals secrets in multirun.yaml, and in a sweep over recipes it follows each one's `hydra.sweeper.params`.
    """

    @staticmethod
    def split_arguments(overrides: list[Override], max_batch_size: int | None) -> list[list[list[str]]]:
        from rlx.config.sweep import member_arguments  # every Hydra program imports this module

        return list(ConcealingSweeper.split_overrides_to_chunks(member_arguments(overrides), max_batch_size))

    def sweep(self, arguments: list[str]) -> Any:
        from rlx.config.sweep import without_secrets

        assert self.config is not None
        self.config = without_secrets(self.config)  # the launcher keeps the real one
        return super().sweep(arguments)


class SearchSweeper(Sweeper):
    """This sweeper checks a search, and then hands it to Hydra's Optuna sweeper with a study that can be resumed."""

    def __init__(self, **settings: Any) -> None:
        """The settings are read from the config, where the sampler's seed can still be changed."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context = hydra_context
        self.task_function = task_function
        self.config = config

    def sweep(self, arguments: list[str]) -> None:
        from rlx.search.study import search

        assert self.config is not None and self.hydra_context is not None
        search(self.config, self.hydra_context, self.task_function)
