"""Checks the names and settings of data sets against the installed reasoning-gym."""

import importlib.util
import logging
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlx.errors import UserError, first_line, suggest

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # the keyword arguments of one data set's config

REFUSED = {
    "codeio": "it makes its tasks by running programs outside any sandbox, and some of those write and delete files",
    "composite": "it only mixes other data sets. List those in env.datasets",
}
_SET_BY_RLX = {"seed": "env.seed", "size": "env.train_size and env.validation_size"}
# The types that the library declares for these settings do not admit its own defaults.
_CORRECTED_TYPES: dict[str, dict[str, Any]] = {
    "rearc": {"diff_lb": float, "diff_ub": float},
    "polynomial_multiplication": {"variables": tuple[str, ...]},
}


def checked_settings(datasets: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Settings]:
    """Return the settings of each of the data sets, in the types that the library declares."""
    if importlib.util.find_spec("reasoning_gym") is None:
        raise UserError(
            "env=reasoning_gym needs the reasoning-gym library, which is not installed. "
            "Run `make install EXTRAS=reasoning-gym`, or `pip install reasoning-gym`."
        )
    from reasoning_gym.factory import DATASETS

    known = sorted(DATASETS.keys() - REFUSED.keys())
    if not datasets:
        raise UserError(f"env.datasets is empty. Set it to a list such as [chain_sum,gcd]. {suggest('', known)}")
    for name in datasets:
        if name in REFUSED:
            raise UserError(f"env.datasets: rlx cannot train on {name}, since {REFUSED[name]}.")
        if name not in known:
            raise UserError(f"env.datasets: reasoning-gym has no data set {name}. {suggest(name, known)}")
        if datasets.count(name) > 1:
            raise UserError(f"env.datasets holds {name} twice. To weigh data sets, put them in data.sources.")
    for name in settings:
        if name not in known:
            raise UserError(f"env.settings.{name}: reasoning-gym has no such data set. {suggest(str(name), datasets)}")
        if name not in datasets and settings[name] is not None:
            log.warning("env.settings.%s has no effect, since that data set is not in env.datasets.", name)
    return {name: _typed(name, DATASETS[name][1], settings.get(name)) for name in datasets}


def _typed(dataset: str, config_class: Any, written: Any) -> Settings:
    key = f"env.settings.{dataset}"
    known = [field.name for field in fields(config_class) if field.name not in _SET_BY_RLX]
    if not isinstance(written, Mapping | None):
        raise UserError(f"{key} takes the data set's settings as keys. {suggest('', known)}")
    types = typing.get_type_hints(config_class) | _CORRECTED_TYPES.get(dataset, {})
    settings = {}
    for name, value in (written or {}).items():
        if name in _SET_BY_RLX:
            raise UserError(f"{key}.{name} is not set for each data set. Use {_SET_BY_RLX[name]}.")
        if name not in known:
            raise UserError(f"{key}.{name} is no setting of that data set. {suggest(str(name), known)}")
        try:
            settings[name] = TypeAdapter(types[name]).validate_python(value)
        except ValidationError as error:
            raise UserError(f"{key}.{name}={value}: {error.errors()[0]['msg']}.") from None
    config = config_class(**settings)
    try:
        if hasattr(config, "validate"):
            config.validate()
    except (AssertionError, ValueError) as error:
        values = ", ".join(f"{name}={getattr(config, name)!r:.40}" for name in known)
        raise UserError(f"{key}: reasoning-gym says: {first_line(error)}. The settings are {values}.") from None
    return settings
