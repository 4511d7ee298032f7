"""Notices a judge's failure that its verifier hides. Several of Gym's catch the error, and give a reward of 0.

With `observability_enabled`, Gym's servers pass the rollout id on, and a model server records each call under it.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from rlx.envs.gym.layout import MODEL, Layout

_SWITCH = "observability_enabled"


class JudgeCalls:
    """This is the record of the calls that episodes in progress have made of models other than the policy."""

    def __init__(self, layout: Layout) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rlx-judge-calls-", ignore_cleanup_errors=True)
        self._observed: set[str] = set()  # only these, since it slows an agent down
        if layout.config.get(_SWITCH) is False:
            return
        for agent in layout.agents:
            servers = [server for server in layout.used_by(agent) if not layout.is_policy(server.name)]
            if any(server.kind == MODEL for server in servers):
                self._observed |= {server.name for server in servers}

    def settings_for(self, server_name: str) -> dict[str, Any]:
        return {_SWITCH: server_name in self._observed, "model_call_capture_dir": self._folder.name}

    def take_failure(self, rollout_id: str) -> str | None:
        """Describes a call of this episode that no later try made good, and forgets its calls."""
        file = Path(self._folder.name, f"{rollout_id}.capture.jsonl")
        if not self._observed or not file.exists():
            return None
        calls = [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]]  # the last may be unfinished
        file.unlink()
        last_tries = {json.dumps([call["model_ref"], call["request"]]): call for call in calls}
        for call in last_tries.values():
            if call["status_code"] != 200:
                return (
                    f"a call of {call['model_ref']['name']} failed ({call['error_category']}). Read that server's log."
                )
        return None

    def close(self) -> None:
        self._folder.cleanup()
