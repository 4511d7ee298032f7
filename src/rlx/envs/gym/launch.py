"""Starts Gym's servers one by one, as `gym env start` would, but without Ray, its head server or any installing.

The two NEMO_GYM_ variables are internal to Gym, which is why `make gym` pins its version.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.config.project import project_folder
from rlx.config.store import built_pythons
from rlx.envs.gym.layout import AGENT, ENVIRONMENT, Layout, Server
from rlx.errors import UserError, suggest
from rlx.process.service import Service

# Gym's limit on the requests that one server has open to another, and its default there; 0 is no limit.
CONNECTION_LIMIT, DEFAULT_CONNECTION_LIMIT = "global_aiohttp_connector_limit_per_host", 1024
PLACEHOLDER_URL = "http://rlx.invalid/v1"  # for the endpoint, where a config is only read
_POLICY_CONFIG = "responses_api_models/vllm_model/configs/vllm_model.yaml"
_INSIDE = Path(__file__).with_name("inside")
# With this, an agent puts its row's rollout id into the model's URL. Only agents get it: rlx keeps the tokens itself.
_ROLLOUT_IDS = {"token_id_capture": {"enabled": True, "all_agents": True, "rebuild_response": False}}
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "DO_NOT_TRACK": "1",
    "PYTHONUNBUFFERED": "1",
}


class GymUnavailableError(UserError):
    """The config cannot be read on this machine, which may be a login node. That of the run may do better."""

    def __init__(self, message: str, reason: str = "NeMo Gym is not installed") -> None:
        super().__init__(message)
        self.reason = reason


def find_python(chosen: str | None) -> str:
    candidates = [chosen] if chosen else list(map(str, built_pythons("gym")))
    for candidate in candidates:
        if python := shutil.which(candidate):
            return str(Path(python).absolute())
    raise GymUnavailableError(
        f"NeMo Gym is not installed: there is no {chosen or built_pythons('gym')[0]}. Run `make gym` in rlx's "
        "checkout, or set env.python to an interpreter that has nemo-gym, or env.url to a Gym that is running."
    )


def resolve(
    python: str, configs: Sequence[str], overrides: Mapping[str, Any], base_url: str, logs: Path | None, seconds: float
) -> Layout:
    """Return Gym's resolved config. Without `logs`, it is only read, and its ports are not for use."""
    settings = {
        "config_paths": [_POLICY_CONFIG, *configs],
        **({"results_dir": str(logs.absolute() / "results")} if logs else {}),
        **overrides,
        "policy_base_url": base_url,
        "policy_api_key": "unused",  # each request carries its episode's key in its metadata
        "policy_model_name": "rlx",
    }
    dotenv = project_folder() / "env.yaml"  # a job's copy of the project lacks it
    is_elsewhere = dotenv.exists() and not Path("env.yaml").exists()
    arguments = {"settings": settings, "offline": not logs, "dotenv": str(dotenv) if is_elsewhere else None}
    try:
        result = run_inside(python, "resolve.py", arguments, seconds)
    except subprocess.TimeoutExpired:
        raise UserError(
            f"Gym did not read its config within env.start_timeout={seconds:g} seconds. Check env.python."
        ) from None
    if result.returncode:
        raise _config_error(python, result.stderr)
    resolved = json.loads(result.stdout.splitlines()[-1])
    if missing := resolved.get("missing"):
        hint = suggest(missing, resolved["known"])
        remedy = hint if hint.startswith("Did") else "Check its path."
        raise UserError(f"env.configs: {missing} is neither in {Path.cwd()} nor in Gym's package. {remedy}")
    # The scheduler bounds the episodes already, and all their model calls go to one host: rlx's endpoint.
    return Layout({CONNECTION_LIMIT: 0, **resolved["config"]}, resolved["folders"])


def _config_error(python: str, errors: str) -> UserError:
    warnings, _, traceback = errors.rpartition("Traceback (most recent call last):")
    # For a server with a wrong value, the exception holds only the config, and the cause is printed before it.
    _, heading, wrong_server = warnings.partition("Almost-Server Detected")
    report = (heading + wrong_server if "AlmostServerError" in traceback else traceback).splitlines()
    first = next((index for index, line in enumerate(report) if line[:1].strip()), 0)
    cause = "\n".join(report[first:][:12])
    problem = f"NeMo Gym, under {python}, did not accept its config:\n{cause}\n"
    if "No module named" in cause:
        return GymUnavailableError(f"{problem}Run `make gym`, or change env.python.")
    if "Environment variable" in cause:
        return GymUnavailableError(f"{problem}Export that variable.", "a variable that they name is not set")
    return UserError(f"{problem}Check env.configs. Values go into env.overrides, and secrets into Gym's env.yaml.")


def servers_to_start(layout: Layout) -> list[Server]:
    entry_servers = [layout.entry_server(agent) for agent in layout.agents]
    return [server for server in layout.servers.values() if server.kind != ENVIRONMENT or server in entry_servers]


def script_of(server: Server) -> Path:
    assert server.folder is not None
    script = server.folder / server.settings["entrypoint"]
    if not script.is_file():
        raise UserError(f"Gym's server {server.name} has no {Path(*script.parts[-3:])}, here or in Gym.")
    return script


def interpreter_of(server: Server, python: str, venvs: str | None) -> str:
    assert server.folder is not None
    prebuilt = [Path(venvs, server.kind, server.implementation, ".venv").absolute()] if venvs else []
    candidates = (venv / "bin/python" for venv in (*prebuilt, server.folder / ".venv"))
    return next((str(candidate) for candidate in candidates if candidate.exists()), python)


async def start_server(server: Server, layout: Layout, settings: dict[str, Any], python: str, logs: Path) -> Service:
    """Start one server. `settings` are laid over the config, for this server alone."""
    assert server.folder is not None
    script = script_of(server)
    config = {**layout.config, **settings}
    if server.implementation == "vllm_model" and layout.is_policy(server.name):
        script = _INSIDE / "policy_server.py"
    config.pop("token_id_capture", None)
    variables = _variables() | {
        "NEMO_GYM_CONFIG_DICT": json.dumps(config | _ROLLOUT_IDS if server.kind == AGENT else config),
        "NEMO_GYM_CONFIG_PATH": server.name,
        "PYTHONPATH": os.pathsep.join([str(server.folder), str(server.root)]),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", "")]),
        "RAY_ADDRESS": "local",  # or a server would join the run's own Ray, which has another Python
    }
    log = logs / f"{server.name}.log"
    return await Service.start(server.name, [python, str(script)], server.folder, variables, log)


def run_inside(python: str, script: str, arguments: Any, seconds: float) -> subprocess.CompletedProcess[str]:
    """Run one of the scripts that need Gym's interpreter. They read JSON, and print it as their last line."""
    return subprocess.run(
        [python, "-P", str(_INSIDE / script)],
        input=json.dumps(arguments),
        env=_variables(),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
        check=False,
    )


def _variables() -> dict[str, str]:
    return _QUIET | {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
