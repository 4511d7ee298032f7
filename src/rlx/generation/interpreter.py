"""Finds the Python that an engine runs under, or says how to get one."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from rlx.config.engines import GenerationConfig
from rlx.config.store import built_pythons
from rlx.errors import UserError

_LOOK_SECONDS = 60


def engine_python(config: GenerationConfig, device: str) -> str | None:
    """Return the interpreter, or None for an engine that is part of rlx and may stay in its process."""
    name, package = config.name, config.package
    if config.python:  # the user's own build, which may well run on a CPU
        python = str(Path(shutil.which(config.python) or config.python).absolute())
        if package and not _has(python, package):
            raise UserError(
                f"generation.python={config.python} has no {package}. Install it there, or run `make {name}`."
            )
        return python
    if not package:
        return None
    target = name if device == "cuda" else f"{name}-cpu"
    for built in built_pythons(target):
        if built.exists() and _has(str(built), package):
            return str(built)
    if device == "cpu":
        trial = f" To try it slowly on a CPU, run `make {target}`." if config.runs_on_cpu else ""
        raise UserError(f"generation={name} needs a GPU, and this run has none. Use generation=torch here.{trial}")
    if importlib.util.find_spec(package):
        return sys.executable
    raise UserError(
        f"generation={name} is not installed. Run `make {name}` in rlx's checkout, or name the bin/python of a "
        f"virtualenv that has {package} in generation.python."
    )


def _has(python: str, package: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    try:
        result = subprocess.run([python, "-c", code], stdin=subprocess.DEVNULL, timeout=_LOOK_SECONDS, check=False)
        return result.returncode == 0
    except subprocess.TimeoutExpired:
        raise UserError(f"{python} did not answer in {_LOOK_SECONDS} s. Check generation.python.") from None
