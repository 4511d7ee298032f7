"""Reads the command line in Hydra's grammar, and puts Hydra's complaints about it in plain words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rlx.config.check import Written, unknown_key
from rlx.config.store import group_options, recipe_files, register_recipes
from rlx.errors import UserError, first_line, suggest


def parse(arguments: Sequence[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(list(arguments))


def as_hydra_takes(argument: str) -> str:
    """Two spellings that are natural, and that Hydra refuses."""
    return f"+{argument}" if argument.startswith("recipe=") else "logger=[]" if argument == "logger=null" else argument


def write(key: str, path: Path) -> str:
    """An override that sets `key` to a path, whatever characters that holds."""
    plain = re.fullmatch(r"[\w./-]+", str(path), re.ASCII)
    return f"{key}={path if plain else QuotedString(str(path), Quote.double).with_quotes()}"


def of_job(hydra_config: Any) -> list[str]:
    """The overrides that Hydra holds for a job or a sweep, with any interpolation left as it was written."""
    return cast(list[str], OmegaConf.to_container(hydra_config.overrides.task))


def recipe_names(overrides: Sequence[Override]) -> list[str]:
    """The recipes that these overrides name, as one, as a list or as a sweep."""
    names: list[Any] = []
    for override in (override for override in overrides if override.key_or_group == "recipe"):
        if isinstance(pattern := override.value(), Glob):
            names += pattern.filter(list(recipe_files()))
        else:
            for value in override.sweep_iterator() if override.is_sweep_override() else [override.value()]:
                names += value if isinstance(value, list) else [value]
    return [str(name) for name in names]


def written_by(arguments: Sequence[str]) -> Written:
    """What the overrides of a single run set, themselves and through their recipes."""
    overrides = parse(arguments)
    names = recipe_names(overrides)
    command_line = {override.key_or_group: override.value() for override in overrides}
    return Written(names[0] if names else None, register_recipes(names), command_line)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read `{error.override}`. Write KEY=VALUE, and put a value with brackets, commas or quotes "
            "inside both kinds of quotes: \"data.system_prompt='Think, then answer.'\""
        ) from None
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        known = group_options(group) or error.options or []
        raise UserError(f"{group}={option} is not an option. {suggest(option, known)}") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from None
    except ValueError as error:
        if not str(error).startswith("Config group override"):
            raise
        raise UserError("A group takes the name of an option, as in algorithm=dapo. --help lists them.") from None


def _explain(error: Exception) -> str:
    message = str(error)
    if match := re.match(r"Could not override '([^']+)'", message):
        return unknown_key(match[1], None)
    if match := re.match(r"Could not append to config. An item is already at '([^']+)'", message):
        return f"{match[1]} exists already. Set it without the +."
    if match := re.match(r"Ambiguous value for argument '(.*)'", message):
        return f"{match[1]} has several values. Add -m to sweep over them, or quote them if they are one text."
    for cause in (error.__cause__, error.__context__, error):
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            return f"{cause.full_key}: {first_line(cause)}."
    return message.strip()
