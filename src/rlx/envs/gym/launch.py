"""Starts Gym's servers one by one, as `gym env start` would, but without Ray, its head server or any installing.

The two NEMO_GYM_ variables are internal to Gym, which is why `make gym` pins its version.
"""

import asyncio
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.config.store import built_pythons
from rlx.errors import UserError
from rlx.process.service import Service

AGENT = "responses_api_agents"
# Gym's limit on the requests that one server has open to another, and its default there; 0 is no limit.
CONNECTION_LIMIT, DEFAULT_CONNECTION_LIMIT = "global_aiohttp_connector_limit_per_host", 1024
_POLICY_CONFIG = "responses_api_models/vllm_model/configs/vllm_model.yaml"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Server:
    name: str
    kind: str
    url: str
    folder: str = ""
    script: str = ""


def installed_python(chosen: str | None) -> str | None:
    candidates = [chosen] if chosen else list(map(str, built_pythons("gym")))
    python = next(filter(None, map(shutil.which, candidates)), None)
    return python and str(Path(python).absolute())


def find_python(chosen: str | None) -> str:
    if python := installed_python(chosen):
        return python
    raise UserError(
        f"NeMo Gym is not installed: there is no {chosen or built_pythons('gym')[0]}. Run `make gym` in rlx's "
        "checkout, or set env.python to an interpreter that has nemo-gym, or env.url to a Gym that is running."
    )


async def resolve(
    python: str, configs: list[str], overrides: dict[str, Any], base_url: str, folder: Path
) -> tuple[dict[str, Any], list[Server]]:
    """Gym's whole config, and the servers that episodes need."""
    settings = {
        "config_paths": [_POLICY_CONFIG, *configs],
        "results_dir": str(folder.absolute() / "results"),
        **overrides,
        "policy_base_url": base_url,
        "policy_api_key": "unused",  # each request carries its episode's key in its metadata
        "policy_model_name": "rlx",
    }
    script = str(Path(__file__).with_name("resolve.py"))
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(python, "-P", script, env=gym_variables(), **pipes)
    try:
        output, errors = await process.communicate(json.dumps(settings).encode())
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        report = errors.decode(errors="replace").rpartition("Traceback (most recent call last):")[2].splitlines()
        first = next((index for index, line in enumerate(report) if line[:1].strip()), 0)
        cause = "\n".join(report[first:][:12])
        remedy = "Run `make gym`, or change env.python." if "No module named" in cause else "Check env.configs."
        raise UserError(f"NeMo Gym, under {python}, did not accept its config:\n{cause}\n{remedy}")
    resolved = json.loads(output.splitlines()[-1])
    # Environment servers only relay /run to an agent, and rlx calls the agent.
    servers = [Server(**server) for server in resolved["servers"] if server["kind"] != "environment_servers"]
    # The scheduler bounds the episodes already, and all their model calls go to one host: rlx's endpoint.
    return {CONNECTION_LIMIT: 0, **resolved["config"]}, servers


async def start_server(server: Server, config: dict[str, Any], python: str, venvs: str | None, logs: Path) -> Service:
    folder = Path(server.folder)
    if not Path(server.script).is_file():
        raise UserError(f"Gym's server {server.name} has no {Path(*Path(server.script).parts[-3:])}, here or in Gym.")
    own = [*([Path(venvs, *folder.parts[-2:], ".venv").absolute()] if venvs else []), folder / ".venv"]
    python = next((str(venv / "bin/python") for venv in own if (venv / "bin/python").exists()), python)
    variables = gym_variables() | {
        "NEMO_GYM_CONFIG_DICT": json.dumps(config),
        "NEMO_GYM_CONFIG_PATH": server.name,
        "PYTHONPATH": os.pathsep.join([str(folder), str(folder.parents[1])]),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")]),
    }
    return await Service.start(server.name, [python, server.script], folder, variables, logs / f"{server.name}.log")


def gym_variables() -> dict[str, str]:
    return _QUIET | {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
