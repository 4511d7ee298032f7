"""This module asks the engine for the names of its options, if it is installed."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

from rlx.config.engines import GenerationConfig
from rlx.config.policies import is_installed
from rlx.config.store import built_pythons
from rlx.errors import first_line, suggest

_IMPORT_SECONDS = 180
# It runs in the engine's virtualenv. An engine may print while it is imported, so the answer is the last line.
_LIST_NAMES = """
import inspect, json, os, pkgutil, sys

def names(source):
    found = pkgutil.resolve_name(source)
    if isinstance(found, dict):
        return list(found)
    parameters = inspect.signature(found).parameters.values()
    named = [entry.name for entry in parameters if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)]
    return named + list(getattr(found, "model_fields", ()))

sections = json.loads(sys.argv[1])
answer = {section: [name for source in sources for name in names(source)] for section, sources in sections.items()}
print("\\n" + json.dumps(answer), flush=True)
os._exit(0)
"""


@dataclass(frozen=True)
class EngineOptions:
    """This is the outcome of the check of an engine's options."""

    problems: list[str] = field(default_factory=list)  # an error message for each option that the engine lacks
    unchecked: str | None = None  # what could not be checked, and why


class _CannotAskError(Exception):
    """The engine could not be asked. The message says why."""


def check_engine_options(config: GenerationConfig) -> EngineOptions:
    """If any option is set, this imports the engine in a child process, which takes some seconds."""
    options, key = config.engine_options, f"generation.engine_args.{config.name}"
    if not (config.option_sources and options and isinstance(options, dict)):
        return EngineOptions()
    try:
        known = _known_names(config, config.option_sources)
    except _CannotAskError as error:
        return EngineOptions(unchecked=f"the names in {key}, since {error}")
    problems = []
    for section, names in known.items():
        given, prefix = (options.get(section), f"{key}.{section}") if section else (options, key)
        for name in given if isinstance(given, dict) else ():
            if name not in names:
                advice = suggest(str(name), names)
                advice = advice if len(advice) < 200 else "See that engine's manual for its options."
                problems.append(f"{prefix}.{name} is not an option of {config.package}. {advice}")
    return EngineOptions(problems)


def check_route_options(config: GenerationConfig) -> EngineOptions:
    """Check that the installed version of the engine reports routes in the way that rlx asks for them."""
    if not config.route_options:
        return EngineOptions()
    try:
        known = _known_names(config, {source: (source,) for source in config.route_options})
    except _CannotAskError as error:
        return EngineOptions(unchecked=f"that {config.package} reports routes, since {error}")
    if lacking := [option for source, option in config.route_options.items() if option not in known[source]]:
        problem = (
            f"policy.router_replay needs the option {lacking[0]}, which the installed {config.package} lacks. Use the "
            f"version that `make {config.name}` builds, or remove the key."
        )
        return EngineOptions([problem])
    return EngineOptions()


def _known_names(config: GenerationConfig, sources: dict[str, tuple[str, ...]]) -> dict[str, list[str]]:
    if not (python := _installed_python(config)):
        raise _CannotAskError(f"{config.package} is not installed here")
    try:
        return _option_names(python, json.dumps(sources))
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2] or f"status {error.returncode}"
        raise _CannotAskError(f"{config.package} does not import here ({cause})") from None
    except (subprocess.TimeoutExpired, OSError) as error:
        cause = first_line(error) if isinstance(error, OSError) else f"no answer in {_IMPORT_SECONDS} s"
        raise _CannotAskError(f"{python} did not run ({cause})") from None


def _installed_python(config: GenerationConfig) -> str | None:
    """Find an interpreter that has the engine. The build for a CPU will do, since it has the same options."""
    if config.python:
        return shutil.which(config.python)
    for python in (*built_pythons(config.name), *built_pythons(f"{config.name}-cpu")):
        if python.exists():
            return str(python)
    return sys.executable if config.package and is_installed(config.package) else None


@functools.cache  # for the members of a sweep
def _option_names(python: str, sources: str) -> dict[str, list[str]]:
    finished = subprocess.run(
        [python, "-c", _LIST_NAMES, sources],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | {"DO_NOT_TRACK": "1", "PYTHONSAFEPATH": "1"},  # a folder named vllm here is not the engine
        timeout=_IMPORT_SECONDS,
        check=True,
    )
    return json.loads(finished.stdout.splitlines()[-1])
