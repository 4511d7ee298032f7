"""Defines what the loops ask of a run's environments between episodes."""

from collections.abc import Sequence
from typing import Any, Protocol

from rlx.records import Group, Metrics

ENV_STATE = "envs"  # its key in the `data` of a checkpoint's state


class StatefulEnvs(Protocol):
    """These are the environments of a run, which hear of each step and may have state."""

    async def on_step(self, step: int, groups: Sequence[Group]) -> Metrics:
        """Give each environment its own groups of this step, and return their metrics."""

    async def current_state(self) -> dict[str, Any]:
        """Return a copy of their state as it is now."""
