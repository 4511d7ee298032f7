"""This module reads the command line in Hydra's grammar, and puts Hydra's complaints about it in plain words."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from rlx.config import text
from rlx.config.limits import Budget, check_brackets
from rlx.config.recipes import recipe_files, recipe_values
from rlx.config.schema import flatten
from rlx.config.secrets import concealed
from rlx.config.store import group_options
from rlx.config.unknown_keys import unknown_key
from rlx.config.yaml_files import KEEPING_A_DOLLAR
from rlx.errors import UserError, first_line, suggest

# Earlier releases need Optuna 2, whose storage fails under SQLAlchemy 2, and later ones need Hydra 1.4.
OPTUNA_SWEEPER_RELEASE = "1.4.0.dev6"
INSTALL_OPTUNA_SWEEPER = (
    f"Run `make install EXTRAS=optuna`, or `pip install hydra-optuna-sweeper=={OPTUNA_SWEEPER_RELEASE}`."
)


def parse(arguments: Sequence[str]) -> list[Override]:
    for argument in arguments:
        key = argument.partition("=")[0]
        check_brackets(argument, f"The argument {key[:80]}")
        Budget(f"The argument {key[:80]}").spend(depth=key.count("."))
    hydra = GlobalHydra.instance()
    loader = hydra.config_loader() if hydra.is_initialized() else None  # which lists the options for a glob
    return OverridesParser.create(loader).parse_overrides(list(arguments))


def as_hydra_takes(argument: str) -> str:
    """Spell an argument so that Hydra reads it as it was meant, or refuse it if its text has been mangled."""
    if argument.startswith("recipe="):
        return f"+{argument}"
    if argument == "logger=null":
        return "logger=[]"
    if "=" not in argument or argument.startswith("-"):
        return argument
    name, _, value = argument.partition("=")
    key = name.lstrip("+")
    _check_text(key, value)
    if "=" in value and not re.search(r"""['"{(\\[]""", value):
        value = ",".join(map(_quoted_if_needed, _paths_in(value)))
    elif text.text_kind(key) and not re.search(r"""['"{(\\]""", value):
        value = re.sub(r"[^][,\s][^][,]*", lambda item: _kept_as_text(key, item[0].rstrip()), value)
    return f"{name}={value}"


def _paths_in(value: str) -> list[str]:
    """Split at the commas of a sweep, but not at those within a member's name, as in `runs/a=1,b=2/model`."""
    paths: list[str] = []
    for piece in value.split(","):
        if paths and "=" in paths[-1].rpartition("/")[2] and re.match(r"[\w.-]+=", piece):
            paths[-1] += f",{piece}"
        else:
            paths.append(piece)
    return paths


def _quoted_if_needed(value: str) -> str:
    return quoted(value) if "=" in value else value


def quoted(value: str) -> str:
    return QuotedString(value, Quote.double).with_quotes()


def _check_text(key: str, value: str) -> None:
    if cause := text.eaten_by_shell(value):
        raise UserError(f"{key}: in the shell, {cause}. Write it in single quotes: '{key}=\"TEXT\"'")
    if text.is_in_curly_quotes(value.strip("[]")):
        raise UserError(f"{key} is in curly quotes. Type straight ones, of both kinds: '{key}=\"TEXT\"'")
    if escape := text.unread_escape(key, value.strip('"')):
        example = f'["{escape}"]' if text.text_kind(key) == "list" else f'"TEXT{escape}TEXT"'
        raise UserError(
            f"{key} holds a backslash and the letter {escape[1]}, since Hydra reads no such escape. Have the shell "
            f"read it, as in $'{key}={example}', or write it in double quotes in a recipe."
        )
    if value == "None" and text.text_kind(key):
        raise UserError(f"{key} would be the word None. Write null for no value, or '{key}=\"None\"' for the word.")


def _kept_as_text(key: str, written: str) -> str:
    """Quote what Hydra would take for a number or a truth value, and then spell otherwise, as 1.10 or true."""
    if not re.fullmatch(r"[\w.+-]{1,100}", written, re.ASCII):
        return written
    value = parse([f"key={written}"])[0].value()
    is_flag = isinstance(value, bool) and key.startswith("cluster.sbatch.")
    return written if value is None or is_flag or str(value) == written else f"'{written}'"


def write(key: str, path: Path) -> str:
    """Return an override that sets `key` to a path, whatever characters that holds."""
    plain = re.fullmatch(r"[\w./-]+", str(path), re.ASCII)
    return f"{key}={path if plain else quoted(str(path))}"


def of_job(hydra_config: Any) -> list[str]:
    """Return the overrides that Hydra holds for a job or a sweep, with any interpolation left as it was written."""
    return cast(list[str], OmegaConf.to_container(hydra_config.overrides.task))


def all_of_job(hydra_config: Any) -> list[str]:
    """Return the overrides of Hydra's own settings and then the job's, which together compose the job again."""
    return [*cast(list[str], OmegaConf.to_container(hydra_config.overrides.hydra)), *of_job(hydra_config)]


def recipe_names(overrides: Sequence[Override]) -> list[str]:
    """Return the recipes that these overrides name, as one, as a list or as a sweep."""
    names: list[Any] = []
    for override in (override for override in overrides if override.key_or_group == "recipe"):
        if isinstance(pattern := override.value(), Glob):
            names += pattern.filter(list(recipe_files()))
        else:
            for value in override.sweep_iterator() if override.is_sweep_override() else [override.value()]:
                names += value if isinstance(value, list) else [value]
    return [str(name) for name in names]


def with_search_path(arguments: Sequence[str]) -> list[str]:
    """Check the recipes that the overrides name, and add their `hydra.searchpath`, which Hydra takes from no recipe."""
    parsed = parse(arguments)
    typed = [override.key_or_group for override in parsed]
    refuse_hydra_folders(typed)
    folders: list[str] = []
    for name in recipe_names(parsed):
        settings = flatten(recipe_values([name]))
        refuse_hydra_folders(settings)
        if not isinstance(listed := settings.get("hydra.searchpath", []), list):
            raise UserError(f"The hydra.searchpath of the recipe {name} must be a list, such as [file://presets].")
        folders += [folder for folder in map(str, listed) if folder not in folders]
    if not folders or "hydra.searchpath" in typed:
        return list(arguments)
    return [*arguments, f"hydra.searchpath=[{','.join(map(quoted, folders))}]"]


def refuse_hydra_folders(keys: Collection[str]) -> None:
    for key in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"):
        if key in keys:
            raise UserError(f"{key} has no effect, since rlx names the folders of runs and sweeps. Set run.dir.")


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read `{_shown(error.override)}`. Write KEY=VALUE, and put a value with brackets, commas or quotes "
            "inside both kinds of quotes: 'data.system_prompt=\"Think, then answer.\"'"
        ) from None
    except MissingConfigException as error:
        if error.missing_cfg_file == "hydra/sweeper/optuna":
            raise UserError(f"hydra/sweeper=optuna is not installed. {INSTALL_OPTUNA_SWEEPER}") from None
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        known = list(dict.fromkeys([*group_options(group), *(error.options or [])]))
        raise UserError(f"{group}={option} is not an option. {suggest(option, known)}") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from None
    except ValueError as error:
        if not str(error).startswith("Config group override"):
            raise
        raise UserError("A group takes the name of an option, as in algorithm=dapo. --help lists them.") from None


def _shown(argument: str) -> str:
    """Conceal an argument that Hydra has refused. A password is likely to hold a sign that its grammar lacks."""
    name, sign, value = argument.partition("=")
    key = name.lstrip("+")
    return f"{name}{sign}{concealed({key: value})[key]}"


def _explain(error: Exception) -> str:
    message = str(error)
    if match := re.match(r"Could not override '([^']+)'", message):
        return unknown_key(match[1], None)
    if match := re.match(r"Could not append to config. An item is already at '([^']+)'", message):
        return f"{match[1]} exists already. Set it without the +."
    if match := re.match(r"Ambiguous value for argument '(.*)'", message):
        return f"{_shown(match[1])} has several values. Add -m to sweep over them, or quote them if they are one text."
    for cause in (error.__cause__, error.__context__, error):
        if isinstance(cause, GrammarParseError):
            return f"{cause.full_key or 'An argument'} cannot be read: {KEEPING_A_DOLLAR}"
        if isinstance(cause, OmegaConfBaseException) and cause.full_key:
            if "is not a ListConfig" in str(cause):
                return f"{cause.full_key} is a list. Write it in brackets, as in '{cause.full_key}=[a,b]'."
            return f"{cause.full_key}: {first_line(cause)}."
    return message.strip()
