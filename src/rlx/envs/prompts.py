"""`env=prompts`: the model answers once, for distillation or for the entries of `rewards` to score."""

from rlx.envs.base import Env
from rlx.records import Task
from rlx.rollout.chat import Chat
from rlx.rollout.scores import NO_REWARD, NoReward


class PromptsEnv(Env):
    """This is an environment in which the model answers once, and which gives no reward itself."""

    async def play(self, task: Task, chat: Chat) -> NoReward:
        await chat.complete(task.messages, task.tools)
        return NO_REWARD
