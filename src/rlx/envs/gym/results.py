"""Reads what Gym's /run returns. Gym gives a broken rollout a reward of 0, and marks it in one of several ways."""

from collections.abc import Mapping
from typing import Any

from rlx.envs.gym.layout import Server
from rlx.records import Reward, Row

_MARKS = ("mask_sample", "_ng_failure_class", "_ng_no_persist", "_ng_dispatch_drained")
_NESTED = ("instance_config", "delegated_response")  # NeMo-RL's older place; the verifier that ns_tools passes on to
_REASONS = ("failure_reason", "_ng_failure_message", "_ng_failure_judge_error", "error", "agent_error_kind")
_TRANSCRIPTS = ("response", "ng_trajectory", "ng_agent_observations")  # rlx saves its own
# What NeMo-Skills' Python tool shows the model when its sandbox does not answer. Slow code gets other words.
_NO_SANDBOX = ("Client timed out", "Error connecting to sandbox")


def reward_of(result: dict[str, Any], row: Row, agent: Server) -> Reward:
    """Raises RuntimeError for a broken rollout, which makes it a failure."""
    if fault := _marked_fault(result) or _unmarked_fault(result, agent):
        raise RuntimeError(f"Gym marked the reward as not valid: {fault:.600}")
    reward: Any = result.get("reward")  # whoever plays the episode checks that it is a number
    left_out = {*row, *_TRANSCRIPTS, "reward", "mask_sample"}
    info = {name: value for name, value in result.items() if name not in left_out and value is not None}
    return Reward(reward, info.pop("reward_components", {}), info)


def _marked_fault(result: Mapping[str, Any]) -> str | None:
    if mark := next((mark for mark in _MARKS if result.get(mark)), None):
        reason = next((result[key] for key in _REASONS if result.get(key)), "no reason given")
        return f"{reason} ({mark}={result[mark]})"
    inner = (_marked_fault(result[key]) for key in _NESTED if isinstance(result.get(key), dict))
    return next(filter(None, inner), None)


def _unmarked_fault(result: Mapping[str, Any], agent: Server) -> str | None:
    output = (result.get("response") or {}).get("output") or []
    if "tool_timeout_count" in result and any(item.get("output") in _NO_SANDBOX for item in output):
        return "ns_tools could not reach its sandbox."
    # The mini-SWE agents catch every exception, and put it or nothing in the place of the tests' report.
    report = result.get("metadata") or {}
    if agent.implementation == "mini_swe_agent" and not report:
        return f"the agent ended without a report. Read the log of {agent.name}."
    # A full context is the model's doing, and keeps its 0.
    if agent.implementation == "mini_swe_agent_2" and "error" in report and "context length" not in report["error"]:
        return str(report["error"]).strip().rpartition("\n")[2]
    return None
