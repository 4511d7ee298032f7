"""The keys that a search varies, and the values that each may take."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from rlx.config import overrides, sweep
from rlx.config.arguments import redacted_arguments, secrets_in
from rlx.config.recipes import recipe_values
from rlx.errors import UserError


@dataclass(frozen=True)
class Space:
    """This is a search's space, with the overrides that are the same for all trials."""

    entries: dict[str, Override]  # the last override of each key, in the recipe's params or on the command line
    named_keys: list[str]  # those whose values name a trial's folder

    @classmethod
    def of(cls, config: DictConfig) -> Self:
        typed = overrides.of_job(config.hydra)
        parsed = overrides.parse([*sweep.recipe_params(config.hydra), *typed])
        space = cls({entry.get_key_element(): entry for entry in parsed}, sweep.varied_keys(config.hydra, typed))
        if not space.searched:
            raise UserError("The search varies nothing. Add a key such as 'optim.lr=tag(log,interval(1e-6,1e-4))'.")
        for entry in space.searched.values():
            _check(entry)
        return space

    @property
    def searched(self) -> dict[str, Override]:
        return {key: entry for key, entry in self.entries.items() if entry.is_sweep_override()}

    def for_optuna(self) -> list[str]:
        """Return the searched overrides alone. The sweeper would store all others in the study, with any secret."""
        return [
            f"{key}=choice({','.join(entry.sweep_string_iterator())})"  # which also spells out a glob
            if entry.is_choice_sweep()
            else str(entry.input_line)
            for key, entry in self.searched.items()
        ]

    def arguments(self, params: Mapping[str, Any]) -> list[str]:
        """Return all overrides of the trial that has these values."""
        return [
            f"{key}={params[key]}" if entry.is_sweep_override() else str(entry.input_line)
            for key, entry in self.entries.items()
        ]

    def folder(self, params: Mapping[str, Any]) -> str:
        return sweep.member_name(self.arguments(params), self.named_keys)

    def extremes(self) -> list[list[str]]:
        """Return the overrides of the runs that stand for all trials in the checks.

        The first has each key's first value. Each other one moves one key to its other end, or to another choice.
        """
        values = {key: _extreme_values(entry) for key, entry in self.searched.items()}
        first = {key: each[0] for key, each in values.items()}
        others = [first | {key: value} for key, each in values.items() for value in each[1:]]
        return [self.arguments(params) for params in (first, *others)]


def _extreme_values(entry: Override) -> list[Any]:
    values: Any = entry.value()
    if entry.is_interval_sweep():
        return [values.start, values.end]
    if entry.is_range_sweep() and not values.shuffle:  # Optuna includes the stop
        steps = int((values.stop - values.start) / values.step + 1e-9)
        return [values.start, values.start + steps * values.step]
    return list(entry.sweep_string_iterator())


def _check(entry: Override) -> None:
    written = str(entry.input_line)
    if redacted_arguments([written], secrets_in([written])) != [written]:
        raise UserError(
            f"The study would store the secrets among the values of {entry.key_or_group}. Export them, and write "
            "'${oc.env:NAME}' for each."
        )
    values: Any = entry.value()
    if entry.is_interval_sweep() and (values.start >= values.end or ("log" in values.tags and values.start <= 0)):
        raise UserError(f"{written}: an interval goes from low to high, and a logarithmic one stays above 0.")
    if entry.is_range_sweep() and (values.start > values.stop or values.step <= 0):
        raise UserError(f"{written}: in a search, a range goes from low to high.")
    if not _extreme_values(entry):
        raise UserError(f"{written} has no value to choose from.")
    if entry.key_or_group == "recipe":
        for name in overrides.recipe_names([entry]):
            if sweep.recipe_params(recipe_values([name]).get("hydra", {})):
                raise UserError(
                    f"A search over recipes has one space, and {name} has hydra.sweeper.params of its own. Move those "
                    "to the command line."
                )
