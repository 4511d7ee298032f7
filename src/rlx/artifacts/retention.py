"""The checkpoints that an earlier start of a run was told to keep, and that a later start therefore may not prune."""

import logging
import re
from typing import Any

from rlx.config.sections import CheckpointConfig

log = logging.getLogger(__name__)

_KEYS = ("keep_top_k", "metric", "mode")


def retention_of(config: CheckpointConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in _KEYS}


def protected_steps(steps: list[int], earlier: dict[str, Any], config: CheckpointConfig, command: str) -> list[int]:
    """Return those of `steps` that may not be pruned, given the run's `earlier` manifest.

    Only a command line that sets checkpoint.keep_top_k anew lifts the protection.
    """
    before = earlier["retention"]
    now = retention_of(config)
    changed = {key for key in _KEYS if before.get(key) != now[key]}
    if _keep_top_k_arguments(command) - _keep_top_k_arguments(earlier.get("command", "")):
        return []
    keeps_more = changed == {"keep_top_k"} and (config.keep_top_k or 0) > (before.get("keep_top_k") or float("inf"))
    if not changed or config.keep_top_k is None or keeps_more:
        return [step for step in earlier.get("protected_steps", []) if step in steps]
    log.info(
        "The %d checkpoints that an earlier start kept stay, although checkpoint.%s has changed. To prune them too, "
        "set checkpoint.keep_top_k on the command line.",
        len(steps),
        min(changed),
    )
    return steps


def _keep_top_k_arguments(command: str) -> set[str]:
    """Return the values that this command line or Python call gives to checkpoint.keep_top_k."""
    return set(re.findall(r"checkpoint\.keep_top_k(?:=|': )(\w+)", command))
