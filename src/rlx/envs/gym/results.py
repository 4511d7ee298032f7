"""Reads what Gym's /run returns. Gym gives a broken rollout a reward of 0, and marks it in one of several ways."""

from collections.abc import Mapping
from typing import Any

from rlx.envs.gym.layout import PARAMETERS, Server
from rlx.records import Reward, Row

_MARKS = ("mask_sample", "_ng_failure_class", "_ng_no_persist", "_ng_dispatch_drained")
# NeMo-RL used to look for marks in the first. The second is from the verifier that ns_tools passes on to.
_NESTED = ("instance_config", "delegated_response")
_REASONS = ("failure_reason", "_ng_failure_message", "_ng_failure_judge_error", "error", "agent_error_kind")
# rlx saves a transcript of its own. The instance_config of swe_agents holds Gym's whole config, with its secrets.
_NOT_SAVED = (PARAMETERS, "response", "ng_trajectory", "ng_agent_observations", "instance_config", "mask_sample")
# What NeMo-Skills' Python tool shows the model when its sandbox does not answer. Slow code gets another message.
_NO_SANDBOX = ("Client timed out", "Error connecting to sandbox")


def reward_of(result: dict[str, Any], row: Row, agent: Server) -> Reward:
    """Raises RuntimeError for a broken rollout, which makes it a failure."""
    if fault := _marked_fault(result) or _verifiers_fault(result) or _agents_fault(result, agent.implementation):
        raise RuntimeError(f"Gym marked the reward as not valid: {fault:.600}")
    reward: Any = result.get("reward")  # whoever plays the episode checks that it is a number
    fields = _verifier_fields(result, row)
    return Reward(reward, fields.pop("reward_components", {}), fields)


def _verifier_fields(result: Mapping[str, Any], row: Row) -> dict[str, Any]:
    """Return what the verifier has added."""
    left_out = {*row, *_NOT_SAVED, "reward"}
    return {
        name: _verifier_fields(value, row) if name in _NESTED and isinstance(value, dict) else value
        for name, value in result.items()
        if name not in left_out and value is not None
    }


def _marked_fault(result: Mapping[str, Any]) -> str | None:
    if mark := next((mark for mark in _MARKS if result.get(mark)), None):
        return f"{_reason(result)} ({mark}={result[mark]})"
    for key in _NESTED:
        if isinstance(result.get(key), dict) and (fault := _marked_fault(result[key])):
            return fault
    return None


def _reason(result: Mapping[str, Any]) -> str:
    return next((str(result[key]) for key in _REASONS if result.get(key)), "no reason given")


def _verifiers_fault(result: Mapping[str, Any]) -> str | None:
    """Find a failure of the verifiers that report one in a field of their own, and set no mark."""
    if result.get("evaluation_completed") is False:  # those for SWE and terminal tasks
        return f"{_reason(result)} (evaluation_completed=False)"
    output = (result.get("response") or {}).get("output") or []
    if "tool_timeout_count" in result and any(item.get("output") in _NO_SANDBOX for item in output):
        return "ns_tools could not reach its sandbox."
    return None


def _agents_fault(result: Mapping[str, Any], implementation: str) -> str | None:
    """Find a failure of the agents that catch every exception, and set no mark."""
    report = result.get("metadata") or {}
    match implementation:
        case "mini_swe_agent" | "harbor_agent" if not report:
            return "the agent ended without a report. Read its log."
        case "mini_swe_agent_2" if "error" in report and "context length" not in report["error"]:
            return str(report["error"]).strip().rpartition("\n")[2]  # a full context is the model's doing
        case "finance_agent" if (result["response"].get("metadata") or {}).get("stop_reason") == "error":
            return "the agent stopped on an error. Read its log."
        case "vcqa_agent" if result.get("error"):
            return str(result["error"])
    return None
