"""One answer, and no reward of its own: for distillation, or where `rewards` has them all."""

from rlx.envs.base import Env
from rlx.records import Task
from rlx.rollout.chat import Chat


class PromptsEnv(Env):
    _gives_reward = False

    async def play(self, task: Task, chat: Chat) -> float:
        await chat.complete(task.messages, task.tools)
        return 0.0
