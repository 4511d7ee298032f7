"""Reinforcement learning for language models, from a recipe.

The names below are the public Python interface: what an environment needs. Every submodule is internal.
"""

from rlx.startup import prepare_command as _prepare_command

_prepare_command()

from rlx.envs.base import Env, RunContext
from rlx.errors import Skip, ToolError
from rlx.records import Address, Reply, Reward, ScoredGroup, Task, ToolCall
from rlx.rollout.chat import Chat

__all__ = [
    "Address",
    "Chat",
    "Env",
    "Reply",
    "Reward",
    "RunContext",
    "ScoredGroup",
    "Skip",
    "Task",
    "ToolCall",
    "ToolError",
]
