"""This module parses the arguments of `python -m rlx`, and hands them on to Hydra."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hydra._internal.utils import get_args_parser

from rlx.config import compose
from rlx.config.overrides import as_hydra_takes, with_search_path, write
from rlx.config.store import CONF_DIR
from rlx.config.yaml_files import read_yaml
from rlx.errors import UserError


@dataclass(frozen=True)
class CommandLine:
    """This is a command line, with each override spelled so that Hydra reads it as it was meant."""

    arguments: list[str]  # in the order in which they were typed
    overrides: list[str]
    flags: argparse.Namespace  # as Hydra's parser names them

    @classmethod
    def parse(cls, typed: Sequence[str]) -> Self:
        flags = get_args_parser().parse_intermixed_args(typed)
        arguments = [as_hydra_takes(argument) if argument in flags.overrides else argument for argument in typed]
        return cls(arguments, list(map(as_hydra_takes, flags.overrides)), flags)

    def for_hydra(self) -> list[str]:
        """Return Hydra's arguments.

        The overrides come first, since Hydra's parser cannot take them on both sides of a flag.
        """
        flags = [argument for argument in self.arguments if argument not in self.overrides]
        if self.flags.shell_completion:
            return [*self.overrides, *flags]
        overrides = self.overrides
        if recipe := self._recipe_by_config_path():
            if any(argument.startswith("+recipe=") for argument in overrides):
                raise UserError(f"--config-path names the recipe {recipe}. Remove +recipe, or list both there.")
            overrides = [write("+recipe", recipe), *overrides]
            flags += ["--config-path", str(CONF_DIR), "--config-name", "config"]  # the last of each flag counts
        overrides = with_search_path(overrides)
        is_primary_config_rlxs = recipe or not (self.flags.config_path or self.flags.config_name)
        if self.flags.cfg and is_primary_config_rlxs:
            overrides = compose.with_site(overrides)
        return [*overrides, *flags]

    def _recipe_by_config_path(self) -> Path | None:
        """Return the file that --config-path names, unless it is a primary config like rlx's."""
        if not self.flags.config_path or self.flags.config_path.startswith("pkg://"):
            return None
        name = (self.flags.config_name or "config").removesuffix(".yaml")
        path = Path(self.flags.config_path, f"{name}.yaml")
        values = read_yaml(path)
        return None if isinstance(values, dict) and "schema" in values.get("defaults", []) else path
