"""Reinforcement learning for language models, from a recipe.

The names below are the public Python interface: what an environment needs. Every submodule is internal.
"""

from rlx.envs.base import Env
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat, Reply

__all__ = ["Chat", "Env", "Reply", "Reward", "Task"]
