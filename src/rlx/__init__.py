"""Reinforcement learning for language models, from a recipe.

The names below are the public Python interface: `train`, `evaluate`, and what a user's code needs.
Every submodule is internal.
"""

from rlx.startup import prepare_command as _prepare_command

_prepare_command()

from typing import TYPE_CHECKING, Any

from rlx.algorithms.loss_inputs import LossInputs
from rlx.envs.base import Env, RunContext
from rlx.errors import RunError, Skip, ToolError, UserError
from rlx.records import Address, Reply, Reward, ScoredGroup, Task, ToolCall
from rlx.rollout.chat import Chat

if TYPE_CHECKING:
    from rlx.api import Result, evaluate, train

__all__ = [
    "Address",
    "Chat",
    "Env",
    "LossInputs",
    "Reply",
    "Result",
    "Reward",
    "RunContext",
    "RunError",
    "ScoredGroup",
    "Skip",
    "Task",
    "ToolCall",
    "ToolError",
    "UserError",
    "evaluate",
    "train",
]


def __getattr__(name: str) -> Any:
    """Every worker imports this package, and only a user's program needs the runner."""
    if name not in ("Result", "evaluate", "train"):
        raise AttributeError(f"module 'rlx' has no attribute {name!r}")
    from rlx import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
