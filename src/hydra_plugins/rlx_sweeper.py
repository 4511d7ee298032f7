"""The sweeper of `-m`. Hydra looks for sweepers in this package alone."""

from typing import Any

from hydra._internal.core_plugins import basic_sweeper


class ConcealingSweeper(basic_sweeper.BasicSweeper):
    """The stock one saves the overrides and the recipe in multirun.yaml, with any secret that they spell out."""

    def sweep(self, arguments: list[str]) -> Any:
        from rlx.config.sweep import without_secrets  # every Hydra program imports this module

        assert self.config is not None
        self.config = without_secrets(self.config)  # the launcher keeps the real one
        return super().sweep(arguments)
