"""What can be checked of a Gym without starting it."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlx.config.envs import GymConfig
from rlx.config.schema import Config
from rlx.envs.gym import launch
from rlx.errors import UserError, suggest

_SECONDS = 120


def check_configs(python: str | None, configs: Sequence[str]) -> None:
    """Refuse a config that Gym does not find. A login node need not have Gym, and then nothing is refused."""
    if (found := _ask_gym(python, configs)) and found["missing"]:
        config = found["missing"][0]
        hint = suggest(config, found["known"])
        remedy = hint if hint.startswith("Did") else "Check its path."
        raise UserError(f"env.configs: {config} is neither in {Path.cwd()} nor in Gym's package. {remedy}")


def gym_unchecked(config: Config) -> Iterator[str]:
    """Phrases for the plan's list of what the dry run could not check."""
    envs = [source.env or config.env for source in config.data.sources.values()] or [config.env]
    for gym in (env for env in envs if isinstance(env, GymConfig) and config.algorithm.samples):
        if gym.url:
            yield f"that a Gym answers at {gym.url}, and has the rows' agents"
        elif _ask_gym(gym.python, []):
            yield "that Gym's servers start, and have the rows' agents"
        else:
            yield "env.configs, since NeMo Gym is not installed here"


def _ask_gym(python: str | None, configs: Sequence[str]) -> dict[str, Any] | None:
    """None where there is no interpreter that has Gym. The start of the run reports that."""
    if not (python := launch.installed_python(python)):
        return None
    command = [python, "-P", str(Path(__file__).with_name("find_configs.py")), *configs]
    try:
        result = subprocess.run(
            command, env=launch.gym_variables(), capture_output=True, text=True, timeout=_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{python} did not import NeMo Gym within {_SECONDS} s. Check env.python.") from None
    if "No module named 'nemo_gym'" in result.stderr:
        return None
    if result.returncode:
        raise UserError(f"NeMo Gym, under {python}, failed:\n{result.stderr[-1000:]}Run `make gym`, or set env.python.")
    return json.loads(result.stdout.splitlines()[-1])
