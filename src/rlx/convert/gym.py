"""This module translates NeMo-RL's `env.nemo_gym`, and notes what in it a run would refuse."""

import re
from pathlib import PurePosixPath
from typing import Any

from rlx.config.secrets import map_texts
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source
from rlx.envs.gym import launch, unsupported
from rlx.envs.gym.layout import AGENT, Layout
from rlx.errors import UserError

_PLUMBING = re.compile(r"port_range_.*|is_trajectory_collection|skip_venv_if_present|nemo_gym_log_dir|num_gpu_nodes")
_SECONDS = 120


def translate_gym(source: Source, recipe: Recipe) -> None:
    recipe.choices["env"] = "gym"
    section = dict(source.take("env.nemo_gym", {}))
    source.take("env.math")
    if not source.take("env.should_mask_flagged_samples", True):
        recipe.leave("env.should_mask_flagged_samples", False, "an episode that Gym flags counts as failed.")
    paths = [path for path in section.pop("config_paths", []) if not path.endswith("vllm_model_for_training.yaml")]
    if policy_model := section.pop("policy_model", None):
        recipe.leave(
            "env.nemo_gym.policy_model", policy_model, "rlx adds that server itself, in front of its own endpoint."
        )
    venvs = section.pop("uv_venv_dir", None)
    overrides = {name: value for name, value in section.items() if not _PLUMBING.fullmatch(name)}
    recipe.set("env", configs=paths, overrides=overrides, venvs=venvs)
    recipe.set("rollout", max_turns=1000, timeout=3600)  # Gym's agents have limits of their own
    _note_start_refusals(recipe, paths, overrides)


def _note_start_refusals(recipe: Recipe, paths: list[str], overrides: dict[str, Any]) -> None:
    try:
        known = map_texts(overrides, lambda text: text.replace("???", "to/come"))
        layout = launch.resolve(launch.find_python(None), paths, known, launch.PLACEHOLDER_URL, None, _SECONDS)
    except UserError as error:
        lack = error.reason if isinstance(error, launch.GymUnavailableError) else " ".join(str(error).splitlines()[:2])
        recipe.unchecked.append(f"Gym's own config files, which a dry run checks. Here: {lack}")
        # The folder of an agent's config tells which agent it is.
        folders = [parts for path in paths if (parts := PurePosixPath(path).parts)[0] == AGENT and len(parts) > 2]
        layout = Layout({parts[1]: {AGENT: {parts[1]: {}}} for parts in folders} | overrides)
    sizes = [recipe.values["algorithm.group_size"]]
    for server in layout.servers.values():
        recipe.start_refusals += [
            *unsupported.server_problems(layout, server),
            *unsupported.group_problems(server, sizes),
        ]
