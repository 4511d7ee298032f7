import asyncio

from rlx import Env


class Deadlocked(Env):
    async def play(self, task, chat):
        await chat.complete(task.messages)
        with chat.waiting():
            await asyncio.Event().wait()
