"""`env=function`: the model answers once, and the user's function scores that."""

from collections.abc import Mapping
from typing import Any

from rlx.envs.prompts import PromptsEnv


class FunctionEnv(PromptsEnv):
    """This environment only plays. The reward manager calls the function at the path `reward`, as its entry `env`."""

    def __init__(self, reward: str, workers: int = 8, reward_args: Mapping[str, Any] | None = None) -> None:
        self.reward = reward
        self.reward_args = dict(reward_args or {})
        self.workers = workers
